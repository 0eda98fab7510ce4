// Vectors of LANES 32-bit lanes, on which C's operators work lane by lane. A cast between them keeps the
// bits. An instruction set's primitives.h defines LANES and then includes this.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define VECTOR_BYTES ((size_t)LANES * 4)

typedef float vec_f __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vec_i __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vec_u __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vec_shorts __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef uint8_t vec_bytes __attribute__((vector_size(VECTOR_BYTES)));

// A function that is specialised for its constant arguments wherever it is called, except in a sanitised
// build, which would take minutes to compile all the copies.
#ifdef UNSPECIALISED
#define INLINE static inline
#else
#define INLINE static inline __attribute__((always_inline))
#endif

INLINE vec_u vec_load_words(const void *from) {
    vec_u words;
    memcpy(&words, from, sizeof words);
    return words;
}

INLINE void vec_store_words(void *to, vec_u words) {
    memcpy(to, &words, sizeof words);
}

// The 32 bits at `from` in every lane.
INLINE vec_u vec_broadcast(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (vec_u){0};
}

// Bytes 4 * quad onwards in every lane.
INLINE vec_u vec_quad(const uint8_t *bytes, int quad) {
    return vec_broadcast(bytes + (size_t)4 * quad);
}

// Byte `index` of each lane, extended with its sign.
INLINE vec_i vec_signed_byte(vec_u bytes, int index) {
    return (vec_i)(bytes << (24 - 8 * index)) >> 24;
}

INLINE vec_f vec_splat(float value) {
    return value - (vec_f){0};
}

INLINE vec_f vec_to_float(vec_i values) {
    return __builtin_convertvector(values, vec_f);
}

// `condition` is the result of a comparison.
INLINE vec_f vec_select(vec_i condition, vec_f yes, vec_f no) {
    return (vec_f)((condition & (vec_i)yes) | (~condition & (vec_i)no));
}
