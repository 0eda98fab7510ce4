// The primitives for AVX2 with FMA and F16C. portable/primitives.h says what each one does.
#pragma once

#define INSTRUCTION_SET avx2
#define LANES 8
#define REGISTERS 16
#define HAS_DIRECT_BATCHES true
#define HAS_WIDE_DOTS false
#define SIGNED_CODE_OFFSET 0
#define EXPANDED_PANELS 2
#define EXPANDED_COLUMNS 4

#include "cpu/kernels/vector_types.h"
#include "cpu/x86/shared.h"

INLINE vec_f vec_fma(vec_f a, vec_f b, vec_f c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vec_f vec_max(vec_f a, vec_f b) {
    return _mm256_max_ps(a, b);
}

INLINE vec_f vec_min(vec_f a, vec_f b) {
    return _mm256_min_ps(a, b);
}

INLINE vec_i vec_round(vec_f values) {
    return (vec_i)_mm256_cvtps_epi32(values);
}

INLINE float vec_sum(vec_f values) {
    return sum_of_eight(values);
}

INLINE void vec_sum_four(const vec_f values[4], float sums[4]) {
    vec_f low = _mm256_unpacklo_ps(values[0], values[1]) + _mm256_unpackhi_ps(values[0], values[1]);
    vec_f high = _mm256_unpacklo_ps(values[2], values[3]) + _mm256_unpackhi_ps(values[2], values[3]);
    vec_f all = _mm256_shuffle_ps(low, high, 0x44) + _mm256_shuffle_ps(low, high, 0xee);
    _mm_storeu_ps(sums, add_halves(all));
}

INLINE float vec_peak(vec_f values) {
    return peak_of_eight(values);
}

INLINE vec_u vec_load_shorts(const void *from) {
    return (vec_u)_mm256_cvtepu16_epi32(load_128(from));
}

INLINE vec_i vec_load_bytes(const void *from) {
    return (vec_i)_mm256_cvtepi8_epi32(load_64(from));
}

INLINE vec_f vec_load_halves(const void *from) {
    return _mm256_cvtph_ps(load_128(from));
}

INLINE void vec_store_halves(void *to, vec_f values) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vec_store_codes(uint8_t *to, const vec_i values[32 / LANES]) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]),
                                       _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]));
    vec_store_words(to, (vec_u)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

INLINE void vec_gather_words(const uint8_t *const rows[LANES], size_t offset, vec_u words[4]) {
    __m256i a = load_two_rows(rows, 0, offset), b = load_two_rows(rows, 1, offset);
    __m256i c = load_two_rows(rows, 2, offset), d = load_two_rows(rows, 3, offset);
    __m256i ab_low = _mm256_unpacklo_epi32(a, b), ab_high = _mm256_unpackhi_epi32(a, b);
    __m256i cd_low = _mm256_unpacklo_epi32(c, d), cd_high = _mm256_unpackhi_epi32(c, d);
    words[0] = (vec_u)_mm256_unpacklo_epi64(ab_low, cd_low);
    words[1] = (vec_u)_mm256_unpackhi_epi64(ab_low, cd_low);
    words[2] = (vec_u)_mm256_unpacklo_epi64(ab_high, cd_high);
    words[3] = (vec_u)_mm256_unpackhi_epi64(ab_high, cd_high);
}

INLINE vec_u vec_gather(const uint32_t *table, const uint32_t indices[LANES]) {
    return (vec_u)gather_eight(table, indices);
}

INLINE vec_u vec_look_up(const int8_t table[16], vec_u indices) {
    return (vec_u)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), (__m256i)indices);
}

// Each byte of `pattern` names a byte of the same lane, or is 0x80 for zero.
INLINE __m256i shuffle_in_lanes(vec_u bytes, uint32_t pattern) {
    const vec_u lane_starts = (vec_u){0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101u;
    return _mm256_shuffle_epi8((__m256i)bytes, (__m256i)(lane_starts + pattern));
}

INLINE vec_u vec_byte_pair(vec_u bytes, int index) {
    return (vec_u)shuffle_in_lanes(bytes, 0x80018000u + 0x00020002u * index);
}

INLINE vec_u dot_pair(vec_u bytes, int index) {
    return vec_byte_pair(bytes, index);
}

INLINE vec_i dot_add_pair(vec_i total, vec_u pair, const void *values) {
    return total + (vec_i)_mm256_madd_epi16((__m256i)pair, (__m256i)vec_broadcast(values));
}

INLINE uint32_t dot_start(const uint8_t *inputs, int count, int offset) {
    __m128i offsets = _mm_set1_epi8((char)offset), sums = _mm_setzero_si128();
    for (int i = 0; i < count; i += 16) {
        sums = _mm_sub_epi16(sums,
                             _mm_maddubs_epi16(offsets, count == 8 ? load_64(inputs) : load_128(inputs + i)));
    }
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
    return (uint32_t)_mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1)));
}

INLINE vec_u dot_add(vec_u partial, vec_u codes, const uint8_t *inputs, int quad) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)vec_quad(inputs, quad));
    return (vec_u)_mm256_add_epi16((__m256i)partial, pairs);
}

INLINE vec_u dot_scale(vec_u bytes, int index) {
    return (vec_u)_mm256_srai_epi16(shuffle_in_lanes(bytes, 0x00800080u + 0x01000100u * index), 8);
}

INLINE vec_i dot_finish(vec_u partial, vec_u scale) {
    return (vec_i)_mm256_madd_epi16((__m256i)partial, (__m256i)scale);
}

INLINE vec_u dot_add_signed(vec_u partial, vec_u codes, const uint8_t *inputs, int quad) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes),
                                         _mm256_sign_epi8((__m256i)vec_quad(inputs, quad), (__m256i)codes));
    return partial + (vec_u)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

// Left alone, compilers reorder a chain of integer additions into a tree that spills every product.
INLINE vec_u vec_pin(vec_u value) {
    __asm__ volatile("" : "+x"(value));
    return value;
}
