// The primitives in C with the compiler's generic vectors: the reference for every instruction set, and the
// description of what each primitive does.
#pragma once

#define INSTRUCTION_SET portable
#define LANES 4
#define REGISTERS 16             // for vectors
#define HAS_DIRECT_BATCHES false // whether products of a few columns unpack their weights in registers
#define HAS_WIDE_DOTS false      // whether dot_add() sums in whole lanes (see kernels/wide_dots.h)
#define SIGNED_CODE_OFFSET 0     // what dot_add_signed() wants added to each code: 0 or 128
#define EXPANDED_PANELS 2        // the tile of a product with many columns: up to 4 panels,
#define EXPANDED_COLUMNS 4       // and 4 or 8 columns

#include "cpu/kernels/vector_types.h"

typedef int16_t vec_pairs __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vec_unsigned_pairs __attribute__((vector_size(VECTOR_BYTES)));

// a * b + c
INLINE vec_f vec_fma(vec_f a, vec_f b, vec_f c) {
    return a * b + c;
}

// Both give `b` if either value is a NaN.
INLINE vec_f vec_max(vec_f a, vec_f b) {
    return vec_select(a > b, a, b);
}

INLINE vec_f vec_min(vec_f a, vec_f b) {
    return vec_select(a < b, a, b);
}

// To the nearest integer, ties to even, for magnitudes below 2^22.
INLINE vec_i vec_round(vec_f values) {
    return (vec_i)((vec_u)(values + 0x1.8p23f) - 0x4b400000u);
}

INLINE float vec_sum(vec_f values) {
    return (values[0] + values[2]) + (values[1] + values[3]);
}

// The sums of four vectors.
INLINE void vec_sum_four(const vec_f values[4], float sums[4]) {
    for (int i = 0; i < 4; i++) sums[i] = vec_sum(values[i]);
}

// The largest lane.
INLINE float vec_peak(vec_f values) {
    float peak = values[0];
    for (int lane = 1; lane < LANES; lane++) peak = values[lane] > peak ? values[lane] : peak;
    return peak;
}

// LANES 16-bit values, extended with zeros.
INLINE vec_u vec_load_shorts(const void *from) {
    vec_shorts shorts;
    memcpy(&shorts, from, sizeof shorts);
    return __builtin_convertvector(shorts, vec_u);
}

// LANES bytes, extended with their signs.
INLINE vec_i vec_load_bytes(const void *from) {
    const int8_t *bytes = from;
    return (vec_i){bytes[0], bytes[1], bytes[2], bytes[3]};
}

// LANES half-precision floats.
INLINE vec_f vec_load_halves(const void *from) {
    vec_u halves = vec_load_shorts(from), magnitude = halves & 0x7fff;
    vec_u finite = (vec_u)((vec_f)(magnitude << 13) * 0x1p112f);
    vec_u special = (vec_u)((vec_i)magnitude >= 0x7c00) & 0x7f800000;
    return (vec_f)(finite | special | (halves & 0x8000) << 16);
}

INLINE void vec_store_halves(void *to, vec_f values) {
    vec_u bits = (vec_u)values & 0x7fffffff;
    vec_f magnitude = (vec_f)bits;
    vec_u normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
    vec_u subnormal = (vec_u)(magnitude + 0.5f) - 0x3f000000;
    vec_u special = 0x7c00 | ((vec_u)((vec_i)bits > 0x7f800000) & 0x200);
    vec_f finite = vec_select(magnitude < 0x1p-14f, (vec_f)subnormal, (vec_f)normal);
    vec_u halves = (vec_u)vec_select(magnitude < 0x1p16f, finite, (vec_f)special);
    halves |= (vec_u)values >> 16 & 0x8000;
    uint16_t shorts[LANES];
    for (int lane = 0; lane < LANES; lane++) shorts[lane] = (uint16_t)halves[lane];
    memcpy(to, shorts, sizeof shorts);
}

// Narrows 32 values to bytes.
INLINE void vec_store_codes(uint8_t *to, const vec_i values[32 / LANES]) {
    for (int i = 0; i < 32; i++) to[i] = (uint8_t)values[i / LANES][i % LANES];
}

// Lane L of words[W] becomes word W at `offset` in rows[L].
INLINE void vec_gather_words(const uint8_t *const rows[LANES], size_t offset, vec_u words[4]) {
    vec_u loaded[LANES];
    for (int lane = 0; lane < LANES; lane++) loaded[lane] = vec_load_words(rows[lane] + offset);
    for (int w = 0; w < 4; w++) words[w] = (vec_u){loaded[0][w], loaded[1][w], loaded[2][w], loaded[3][w]};
}

// The table's entry at each lane's index.
INLINE vec_u vec_gather(const uint32_t *table, const uint32_t indices[LANES]) {
    return (vec_u){table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

// Replaces each byte, from 0 to 15, by its entry in the table.
INLINE vec_u vec_look_up(const int8_t table[16], vec_u indices) {
    vec_bytes bytes = (vec_bytes)indices;
    for (size_t i = 0; i < VECTOR_BYTES; i++) bytes[i] = (uint8_t)table[bytes[i]];
    return (vec_u)bytes;
}

// Bytes 2 * index and 2 * index + 1 of each lane, unsigned, as a pair of 16-bit values.
INLINE vec_u vec_byte_pair(vec_u bytes, int index) {
    vec_u both = bytes >> 16 * index;
    return (both & 0xff) | (both & 0xff00) << 8;
}

// The dot product of the two signed 16-bit values in each lane; not itself a primitive.
INLINE vec_i dot_of_pairs(vec_u a, vec_u b) {
    return ((vec_i)(a << 16) >> 16) * ((vec_i)(b << 16) >> 16) + ((vec_i)a >> 16) * ((vec_i)b >> 16);
}

// The same bytes as vec_byte_pair(), in the form that dot_add_pair() takes.
INLINE vec_u dot_pair(vec_u bytes, int index) {
    return vec_byte_pair(bytes, index);
}

// Adds the dot product of each lane's pair and two signed 16-bit values.
INLINE vec_i dot_add_pair(vec_i total, vec_u pair, const void *values) {
    return total + dot_of_pairs(pair, vec_broadcast(values));
}

// A narrow dot product runs over at most 32 weights a lane, in a form of the instruction set's choice. Here
// that is two 16-bit sums, each over half of the products. They may wrap on the way, as long as the true
// sums of (code - offset) * input fit.

// The lane to start from, for 8, 16 or 32 inputs and codes that stand for (code - offset).
INLINE uint32_t dot_start(const uint8_t *inputs, int count, int offset) {
    int sums[2] = {0, 0};
    for (int i = 0; i < count; i++) sums[i / 2 % 2] -= offset * (int8_t)inputs[i];
    return (uint16_t)sums[0] | (uint32_t)(uint16_t)sums[1] << 16;
}

// Adds the products of four codes, below 128, and signed inputs 4 * quad onwards. A set with wide dots may
// read up to the next multiple of 16 inputs.
INLINE vec_u dot_add(vec_u partial, vec_u codes, const uint8_t *all_inputs, int quad) {
    vec_u inputs = vec_quad(all_inputs, quad);
    vec_unsigned_pairs weights = (vec_unsigned_pairs)codes;
    vec_unsigned_pairs even = (vec_unsigned_pairs)((vec_pairs)((vec_unsigned_pairs)inputs << 8) >> 8);
    vec_unsigned_pairs odd = (vec_unsigned_pairs)((vec_pairs)inputs >> 8);
    return (vec_u)((vec_unsigned_pairs)partial + (weights & 0xff) * even + (weights >> 8) * odd);
}

// Byte `index` of each lane, signed, as dot_finish() takes it.
INLINE vec_u dot_scale(vec_u bytes, int index) {
    vec_u scale = (vec_u)vec_signed_byte(bytes, index);
    return (scale & 0xffff) | scale << 16;
}

// The dot product times the scale.
INLINE vec_i dot_finish(vec_u partial, vec_u scale) {
    return dot_of_pairs(partial, scale);
}

// Like dot_add(), but for signed codes, and into whole lanes. No input is -128.
INLINE vec_u dot_add_signed(vec_u partial, vec_u codes, const uint8_t *all_inputs, int quad) {
    vec_u inputs = vec_quad(all_inputs, quad);
    vec_pairs even = ((vec_pairs)((vec_unsigned_pairs)codes << 8) >> 8) *
                     ((vec_pairs)((vec_unsigned_pairs)inputs << 8) >> 8);
    vec_u pairs = (vec_u)(even + ((vec_pairs)codes >> 8) * ((vec_pairs)inputs >> 8));
    return partial + (vec_u)(((vec_i)(pairs << 16) >> 16) + ((vec_i)pairs >> 16));
}

// Asks the compiler to have computed a value by this point.
INLINE vec_u vec_pin(vec_u value) {
    return value;
}
