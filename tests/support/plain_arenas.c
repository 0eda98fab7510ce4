// Preloaded into llama.cpp's programs. A tensor split reserves arenas of a GiB and barely
// touches them, but AddressSanitizer would write a shadow of every byte, which takes longer than most tests.
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#define ARENA_BYTES (IS_SANITIZED ? (size_t)1 << 30 : SIZE_MAX)

// NOLINTBEGIN(misc-use-internal-linkage): ggml declares these in a private header
__attribute__((visibility("default"))) void *ggml_aligned_malloc(size_t size) {
    if (size < ARENA_BYTES) return ((void *(*)(size_t))dlsym(RTLD_NEXT, __func__))(size);
    void *arena = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return arena == MAP_FAILED ? NULL : arena;
}

__attribute__((visibility("default"))) void ggml_aligned_free(void *memory, size_t size) {
    if (size < ARENA_BYTES) {
        ((void (*)(void *, size_t))dlsym(RTLD_NEXT, __func__))(memory, size);
    } else {
        munmap(memory, size);
    }
}
// NOLINTEND(misc-use-internal-linkage)
