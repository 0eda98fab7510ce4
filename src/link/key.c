#include "link/key.h"

#include "base/folders.h"
#include "base/lines.h"
#include "base/log.h"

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
    struct lines lines;
    TRY(lines_read(&lines, stream, source, error));
    const char *line = lines_next(&lines);
    if (line && key_parse(line, key) && !lines_next(&lines)) return STATUS_OK;
    return FAIL(
        error, STATUS_INVALID,
        "%s does not hold a key: expected the one line of %zu characters that `caravan key show` prints",
        source, KEY_TEXT_LENGTH);
}

status key_path(char path[PATH_MAX], struct error *error) {
    return folder_path(FOLDER_CONFIG, "key", path, error);
}

static status publish(const struct key *key, const char *path, bool replace, struct error *error) {
    struct key_text line = key_format(key);
    line.text[KEY_TEXT_LENGTH] = '\n';
    return file_publish(path, line.text, sizeof line.text, replace, error);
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
        snprintf(kept, sizeof kept, "%s" KEY_PREVIOUS_SUFFIX, path);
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
