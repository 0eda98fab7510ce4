#include "link/key.h"

#include "base/log.h"
#include "base/parse.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define KEY_TEXT_LENGTH (sizeof(struct key_text) - 1)
#define MAX_KEY_FILE_BYTES 4096

static void require_crypto(bool succeeded) {
    if (succeeded) return;
    log_line("OpenSSL cannot make a key");
    _Exit(1);
}

void random_fill(void *bytes, size_t size) {
    require_crypto(RAND_bytes(bytes, (int)size) == 1);
}

struct key_text key_format(const struct key *key) {
    struct key_text result;
    EVP_EncodeBlock((unsigned char *)result.text, key->bytes, KEY_BYTES);
    return result;
}

static bool key_parse(const char *text, struct key *key) {
    unsigned char decoded[KEY_BYTES + 1];
    if (strlen(text) != KEY_TEXT_LENGTH) return false;
    if (EVP_DecodeBlock(decoded, (const unsigned char *)text, KEY_TEXT_LENGTH) != sizeof decoded)
        return false;
    memcpy(key->bytes, decoded, KEY_BYTES);
    return strcmp(key_format(key).text, text) == 0;
}

status key_read(FILE *stream, const char *source, struct key *key, struct error *error) {
    char text[MAX_KEY_FILE_BYTES + 1];
    // A person at a terminal ends with Enter, not with the end of the file.
    size_t size = 0;
    if (!isatty(fileno(stream))) {
        size = fread(text, 1, MAX_KEY_FILE_BYTES, stream);
    } else if (fgets(text, sizeof text, stream)) {
        size = strlen(text);
    }
    if (ferror(stream)) return FAIL(error, STATUS_SYSTEM, "cannot read %s: %s", source, strerror(errno));
    text[size] = '\0';
    if (strlen(text) != size)
        return FAIL(error, STATUS_INVALID, "%s is not UTF-8 text; save it as UTF-8", source);
    char *rest = text + (strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0);
    int keys = 0;
    bool valid = size < MAX_KEY_FILE_BYTES;
    for (char *line = strsep(&rest, "\r\n"); line; line = strsep(&rest, "\r\n")) {
        line[strcspn(line, "#")] = '\0';
        line = text_trim(line);
        if (!*line) continue;
        valid = valid && key_parse(line, key);
        keys++;
    }
    if (valid && keys == 1) return STATUS_OK;
    return FAIL(
        error, STATUS_INVALID,
        "%s does not hold a key: expected the one line of %zu characters that `caravan key show` prints",
        source, KEY_TEXT_LENGTH);
}

status key_path(char path[PATH_MAX], struct error *error) {
    static const struct {
        const char *variable, *suffix;
    } places[] = {
        {"CARAVAN_HOME", "key"}, {"XDG_CONFIG_HOME", "caravan/key"}, {"HOME", ".config/caravan/key"}};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *folder = getenv(places[i].variable);
        if (!folder || !*folder) continue;
        if (snprintf(path, PATH_MAX, "%s/%s", folder, places[i].suffix) < PATH_MAX) return STATUS_OK;
        return FAIL(error, STATUS_TOO_LARGE, "%s is too long", places[i].variable);
    }
    return FAIL(error, STATUS_INVALID, "there is no place for the cluster key; set CARAVAN_HOME or HOME");
}

// Writes the whole file under another name first, so that no reader sees part of a key.
static status publish(const struct key *key, const char *path, bool replace, struct error *error) {
    char draft[PATH_MAX + 32];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    for (char *slash = strchr(draft + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(draft, 0700);
        *slash = '/';
    }
    int file = mkostemp(draft, O_CLOEXEC);
    bool done = file >= 0 && dprintf(file, "%s\n", key_format(key).text) > 0 && fsync(file) == 0 &&
                (replace ? rename(draft, path) == 0 : link(draft, path) == 0 || errno == EEXIST);
    if (!done) error_format(error, "cannot write the cluster key %s: %s", path, strerror(errno));
    if (file >= 0) {
        close(file);
        unlink(draft);
    }
    return done ? STATUS_OK : STATUS_SYSTEM;
}

static status read_file(const char *path, bool must_be_private, struct key *key, struct error *error) {
    FILE *stream = fopen(path, "re");
    if (!stream)
        return FAIL(error, STATUS_SYSTEM, "cannot read the cluster key %s: %s", path, strerror(errno));
    status result = key_read(stream, path, key, error);
    struct stat file;
    if (result == STATUS_OK && must_be_private && fstat(fileno(stream), &file) == 0 && file.st_mode & 077) {
        result = FAIL(error, STATUS_DENIED, "other users can reach the cluster key %s; run `chmod 600` on it",
                      path);
    }
    fclose(stream);
    return result;
}

status key_load(struct key *key, struct error *error) {
    char path[PATH_MAX];
    TRY(key_path(path, error));
    if (access(path, F_OK)) {
        random_fill(key->bytes, KEY_BYTES);
        TRY(publish(key, path, false, error));
    }
    return read_file(path, true, key, error);
}

status key_store(const struct key *key, struct error *error) {
    char path[PATH_MAX];
    TRY(key_path(path, error));
    struct key earlier;
    if (read_file(path, false, &earlier, error) == STATUS_OK && memcmp(&earlier, key, sizeof earlier) != 0) {
        char kept[PATH_MAX + 16];
        snprintf(kept, sizeof kept, "%s.previous", path);
        TRY(publish(&earlier, kept, true, error));
    }
    return publish(key, path, true, error);
}

struct key key_for_peer(const struct key *session_key, uint8_t rank, uint32_t attempt) {
    uint8_t label[9] = {'p', 'e', 'e', 'r', rank};
    store_fixed(label + 5, attempt, 4);
    struct key key;
    require_crypto(HMAC(EVP_sha256(), session_key->bytes, KEY_BYTES, label, sizeof label, key.bytes, NULL));
    return key;
}
