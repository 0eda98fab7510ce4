#include "base/alloc.h"

#include "base/log.h"

#include <stdlib.h>

static void *checked(void *memory) {
    if (memory) return memory;
    log_line("out of memory");
    _Exit(1);
}

void *alloc_zeroed(size_t count, size_t size) {
    return checked(calloc(MAX(count, 1), MAX(size, 1)));
}

void *alloc_resized(void *memory, size_t size) {
    return checked(realloc(memory, MAX(size, 1)));
}
