// The store's format, which every later release must open, its promises under random use, and the digests
// that a client keeps.
#include "base/clock.h"
#include "base/descriptor.h"
#include "check.h"
#include "store/digest_cache.h"
#include "store/store.h"
#include "unit/workers.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static struct error error;

static void test_format_version_1(void) {
    uint8_t file[ENTRY_HEADER_BYTES + 3] = "CRVW\1\0\0\0\3\0\0\0\0\0\0\0model.gguf";
    store_fixed(file + 120, 0xabc81edd979df337u, 8);
    store_fixed(file + 128, 'a' | 'b' << 8 | 'c' << 16, 3);
    char path[PATH_MAX];
    snprintf(path, sizeof path,
             "%s/weights-v1/ba/ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
             test_home());
    struct shelf shelf;
    CHECK_OK(shelf_locate(test_home(), &shelf, &error));
    struct digest digest = digest_of("abc", 3);
    uint8_t bytes[3];
    CHECK(entry_read(&shelf, &digest, bytes, 3) == ENTRY_MISSING);
    CHECK_OK(file_publish(path, file, sizeof file, true, &error));
    CHECK(entry_read(&shelf, &digest, bytes, 3) == ENTRY_SOUND && memcmp(bytes, "abc", 3) == 0);
    int descriptor = open(path, O_WRONLY);
    CHECK(descriptor >= 0);
    for (size_t bit = 0; bit < 8 * sizeof file; bit++) {
        file[bit / 8] ^= 1 << bit % 8;
        CHECK(descriptor_write_at(descriptor, file, sizeof file, 0));
        CHECK(entry_read(&shelf, &digest, bytes, 3) == ENTRY_DAMAGED);
        file[bit / 8] ^= 1 << bit % 8;
    }
    close(descriptor);
}

enum { PIECES = 40, LARGEST_PIECE = 20000, CAP_BYTES = 150000 };

// Each is some first part of `content`.
static struct sample {
    size_t size;
    struct digest digest;
    int64_t used_ns; // 0 if it is not in the store
} samples[PIECES];
static uint8_t content[LARGEST_PIECE];

static bool is_stored(const struct shelf *shelf, const struct sample *sample) {
    static uint8_t bytes[LARGEST_PIECE];
    enum entry_state state = entry_read(shelf, &sample->digest, bytes, sample->size);
    CHECK(state == ENTRY_MISSING || (state == ENTRY_SOUND && memcmp(bytes, content, sample->size) == 0));
    return state == ENTRY_SOUND;
}

static uint64_t stored_bytes(const struct shelf *shelf) {
    uint64_t total = 0;
    for (const struct sample *sample = samples; sample < samples + PIECES; sample++)
        total += is_stored(shelf, sample) ? disk_bytes(ENTRY_HEADER_BYTES + sample->size) : 0;
    return total;
}

// Whatever has gone was used before this load began, and before anything that stayed.
static void check_evictions(const struct shelf *shelf, int64_t load_began_ns) {
    int64_t newest_gone_ns = 0;
    int64_t oldest_kept_ns = NEVER_NS;
    for (struct sample *sample = samples; sample < samples + PIECES; sample++) {
        bool stored = is_stored(shelf, sample);
        CHECK(!stored || sample->used_ns);
        if (stored) oldest_kept_ns = MIN(oldest_kept_ns, sample->used_ns);
        if (stored) continue;
        newest_gone_ns = MAX(newest_gone_ns, sample->used_ns);
        sample->used_ns = 0;
    }
    CHECK(newest_gone_ns < load_began_ns && newest_gone_ns < oldest_kept_ns);
}

static status add(struct store *store, const struct sample *sample, int64_t load_began_ns) {
    status result = store_add(store, &sample->digest, "model", content, sample->size, load_began_ns, &error);
    CHECK_THAT(result == STATUS_OK || result == STATUS_TOO_LARGE, "%s", error.text);
    return result;
}

// Loads add and use pieces, while a user deletes some.
static void test_random_use(const struct store_options *options, uint64_t seed) {
    struct store store = {.options = options};
    int64_t load_began_ns = 0;
    int refusals = 0;
    for (int step = 0; step < 600; step++) {
        if (!load_began_ns || !random_between(&seed, 0, 14)) load_began_ns = clock_wall_ns();
        struct sample *sample = &samples[random_next(&seed) % PIECES];
        if (step % 10 == 9) {
            unlink(entry_path(&options->shelf, &sample->digest).text);
            sample->used_ns = 0;
        } else if (entry_touch(&options->shelf, &sample->digest) ||
                   add(&store, sample, load_began_ns) == STATUS_OK) {
            CHECK(is_stored(&options->shelf, sample));
            sample->used_ns = clock_wall_ns();
        } else {
            refusals++;
        }
        check_evictions(&options->shelf, load_began_ns);
        CHECK(stored_bytes(&options->shelf) <= CAP_BYTES);
    }
    CHECK(refusals > 0 && refusals < 300);
    store_close(&store);
}

static void test_concurrent_writers(const struct store_options *options) {
    struct store store = {.options = options};
    for (uint64_t seed = 1; seed <= 3; seed++) {
        if (fork()) continue;
        for (int step = 0; step < 200; step++) {
            add(&store, &samples[random_next(&seed) % PIECES], clock_wall_ns());
            is_stored(&options->shelf, &samples[random_next(&seed) % PIECES]);
        }
        _exit(0);
    }
    for (int i = 0, outcome = 0; i < 3; i++) CHECK(wait(&outcome) > 0 && outcome == 0);
    uint64_t used_bytes = stored_bytes(&options->shelf);
    struct store_usage usage;
    CHECK_OK(store_trim(&store, false, &usage, &error));
    CHECK(used_bytes > 0 && used_bytes <= CAP_BYTES && usage.used_bytes == used_bytes);
    store_close(&store);
}

static void test_promises(void) {
    uint64_t seed = 6;
    for (size_t i = 0; i < LARGEST_PIECE; i++) content[i] = (uint8_t)random_next(&seed);
    for (size_t i = 0; i < PIECES; i++) {
        samples[i].size = 1 + i * (LARGEST_PIECE / PIECES);
        samples[i].digest = digest_of(content, samples[i].size);
    }
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/capped", test_home());
    static struct store_options options = {.cap_bytes = CAP_BYTES};
    CHECK_OK(shelf_locate(folder, &options.shelf, &error));
    test_random_use(&options, seed);
    test_concurrent_writers(&options);
}

// Whether a digest added now is known the next time.
static bool remembers(const char *path) {
    usleep(50000); // the file settles
    struct file_identity identity;
    int file = model_file_open(path, &identity);
    CHECK(file >= 0);
    struct extent extent = {4, 4, 1, 0};
    struct digest digest = {{1}};
    struct digest_cache *cache = digest_cache_open(file, &identity);
    CHECK(!digest_cache_find(cache, extent, &digest));
    digest_cache_add(cache, extent, &digest);
    digest_cache_close(cache);
    cache = digest_cache_open(file, &identity);
    bool found = digest_cache_find(cache, extent, &digest);
    digest_cache_close(cache);
    close(file);
    return found;
}

static void test_digest_cache(void) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/model.gguf", test_home());
    CHECK_OK(file_publish(path, "GGUFdata", 8, true, &error));
    CHECK(remembers(path));
    // After the first, stores through a mapping leave the file's times alone.
    int file = open(path, O_RDWR);
    char *mapped = mmap(NULL, 8, PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(file >= 0 && mapped != MAP_FAILED);
    close(file);
    mapped[4] = 'D';
    CHECK(!remembers(path));
    munmap(mapped, 8);
    CHECK(remembers(path));
}

int main(void) {
    test_format_version_1();
    test_promises();
    test_digest_cache();
    return 0;
}
