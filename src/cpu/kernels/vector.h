// What the kernels are written in: the primitives of the instruction set being compiled, and what follows
// from them.
#pragma once

#include "base/alloc.h"
#include "cpu/kernels.h"
#include "primitives.h"

#define PASTE_(a, b) a##_##b
#define PASTE(a, b) PASTE_(a, b)
#define OF_THIS_SET(name) PASTE(INSTRUCTION_SET, name)

extern const struct kernels OF_THIS_SET(kernels);
extern const struct quant_kernels OF_THIS_SET(quant_kernels)[GGML_TYPE_COUNT];
extern const struct float_kernels OF_THIS_SET(float_kernels)[GGML_TYPE_COUNT];
extern const struct row_kernels OF_THIS_SET(row_kernels);

// A tile's loops must vanish for its arrays to live in registers. The long loops over a block are unrolled
// too, except where a short build matters more than speed.
#if defined(UNSPECIALISED)
#define UNROLL
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define UNROLL _Pragma("GCC unroll 64")
#endif
#ifdef UNSPECIALISED
#define KEEP_LOOP // GCC warns of a hint on a loop whose condition the sanitizer checks
#else
#define KEEP_LOOP _Pragma("GCC unroll 1")
#endif
#ifdef KEEP_LOOPS
#define UNROLL_LONG KEEP_LOOP
#else
#define UNROLL_LONG UNROLL
#endif

#define CACHE_LINE_BYTES 64

// Memory delivers its full rate only to several distant streams, read in turn and a little ahead of their
// use.
#define STREAMS 4
#define STREAM_AHEAD_BYTES 1152

// The address may lie outside any object, so it is not formed by pointer arithmetic.
INLINE void prefetch(const void *base, size_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + offset)); // NOLINT(performance-no-int-to-ptr)
}

// Hides where a pointer came from, so that the compiler loads through it again rather than spill what it
// loaded.
INLINE const void *opaque(const void *pointer) {
    __asm__ volatile("" : "+r"(pointer));
    return pointer;
}

INLINE vec_f vec_load(const void *from) {
    return (vec_f)vec_load_words(from);
}

INLINE void vec_store(void *to, vec_f values) {
    vec_store_words(to, (vec_u)values);
}

// The first `count` lanes, if that is fewer than all; the others are zero.
INLINE vec_f vec_load_some(const float *from, int64_t count) {
    if (count >= LANES) return vec_load(from);
    float values[LANES] = {0};
    for (int lane = 0; lane < count; lane++) values[lane] = from[lane];
    return vec_load(values);
}

INLINE void vec_store_some(float *to, vec_f values, int64_t count) {
    if (count >= LANES) {
        vec_store(to, values);
        return;
    }
    float lanes[LANES];
    vec_store(lanes, values);
    for (int lane = 0; lane < count; lane++) to[lane] = lanes[lane];
}

INLINE vec_f vec_load_some_halves(const void *from, int64_t count) {
    if (count >= LANES) return vec_load_halves(from);
    uint16_t halves[LANES] = {0};
    memcpy(halves, from, count * sizeof *halves);
    return vec_load_halves(halves);
}

INLINE vec_f vec_abs(vec_f values) {
    return (vec_f)((vec_u)values & 0x7fffffff);
}

// Rounds a multiple of 32 values to 8-bit codes. Returns their scale, which is not finite if a value is not.
INLINE float round_to_codes(const float *values, int count, uint8_t *codes) {
    vec_f peaks[2] = {{0}, {0}};
    vec_u poison = {0}; // zeros of either sign, unless a NaN or an infinity passes
    for (int at = 0; at < count; at += 2 * LANES) {
        UNROLL for (int i = 0; i < 2; i++) peaks[i] =
            vec_max(peaks[i], vec_abs(vec_load(values + at + i * LANES)));
    }
    float peak = vec_peak(vec_max(peaks[0], peaks[1]));
    float inverse = peak > 0x1p-120f ? 127.0f / peak : 0.0f;
    for (int at = 0; at < count; at += 32) {
        vec_i rounded[32 / LANES];
        UNROLL for (int i = 0; i < 32 / LANES; i++) {
            vec_f scaled = vec_load(values + at + i * LANES) * inverse;
            poison |= (vec_u)(scaled * 0.0f);
            rounded[i] = vec_round(scaled);
        }
        vec_store_codes(codes + at, rounded);
    }
    return peak / 127.0f + vec_sum((vec_f)poison);
}

// Runs the statement for each vector of a row, with `at` its first index and `some` its count of values.
// The statement is compiled twice, so that only the last vector pays for being partial.
#define FOR_EACH_VECTOR(count, ...)                                                                          \
    do {                                                                                                     \
        int64_t at = 0;                                                                                      \
        for (const int64_t some = LANES; at + some <= (count); at += some) __VA_ARGS__;                      \
        const int64_t some = (count) - at;                                                                   \
        if (some > 0 && some < LANES) __VA_ARGS__;                                                           \
    } while (0)
