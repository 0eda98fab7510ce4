// Allocation of bookkeeping whose size is already bounded. When it fails the process ends with a message.
// Tensor memory, whose size a user chooses, is never allocated here.
#pragma once

#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

// Release both with free(). Neither returns NULL, even for a size of zero.
void *alloc_zeroed(size_t count, size_t size) __attribute__((returns_nonnull));
void *alloc_resized(void *memory, size_t size) __attribute__((returns_nonnull));
