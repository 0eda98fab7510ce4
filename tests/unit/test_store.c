// The store's format, which every later release must open, and the digests that a client keeps.
#include "base/descriptor.h"
#include "check.h"
#include "store/digest_cache.h"
#include "store/store.h"
#include "unit/workers.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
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
    test_digest_cache();
    return 0;
}
