// The primitives for AVX-512 (F, BW, DQ and VL) with VNNI. portable/primitives.h says what each one does.
#pragma once

#define INSTRUCTION_SET avx512
#define LANES 16
#define REGISTERS 32
#define HAS_DIRECT_BATCHES true
#define HAS_WIDE_DOTS true
#define SIGNED_CODE_OFFSET 128
#define EXPANDED_PANELS 2
#define EXPANDED_COLUMNS 8

#include "cpu/kernels/vector_types.h"
#include "cpu/x86/shared.h"

INLINE __m256 low_half(vec_f values) {
    return _mm512_castps512_ps256(values);
}

INLINE __m256 high_half(vec_f values) {
    return _mm512_extractf32x8_ps(values, 1);
}

INLINE vec_f vec_fma(vec_f a, vec_f b, vec_f c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vec_f vec_max(vec_f a, vec_f b) {
    return _mm512_max_ps(a, b);
}

INLINE vec_f vec_min(vec_f a, vec_f b) {
    return _mm512_min_ps(a, b);
}

INLINE vec_i vec_round(vec_f values) {
    return (vec_i)_mm512_cvtps_epi32(values);
}

INLINE float vec_sum(vec_f values) {
    return sum_of_eight(low_half(values) + high_half(values));
}

INLINE void vec_sum_four(const vec_f values[4], float sums[4]) {
    vec_f low = _mm512_unpacklo_ps(values[0], values[1]) + _mm512_unpackhi_ps(values[0], values[1]);
    vec_f high = _mm512_unpacklo_ps(values[2], values[3]) + _mm512_unpackhi_ps(values[2], values[3]);
    vec_f all = _mm512_shuffle_ps(low, high, 0x44) + _mm512_shuffle_ps(low, high, 0xee);
    _mm_storeu_ps(sums, add_halves(low_half(all) + high_half(all)));
}

INLINE float vec_peak(vec_f values) {
    return peak_of_eight(_mm256_max_ps(low_half(values), high_half(values)));
}

INLINE vec_u vec_load_shorts(const void *from) {
    return (vec_u)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE vec_i vec_load_bytes(const void *from) {
    return (vec_i)_mm512_cvtepi8_epi32(load_128(from));
}

INLINE vec_f vec_load_halves(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE void vec_store_halves(void *to, vec_f values) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vec_store_codes(uint8_t *to, const vec_i values[32 / LANES]) {
    __m128i low = _mm512_cvtsepi32_epi8((__m512i)values[0]), high = _mm512_cvtsepi32_epi8((__m512i)values[1]);
    _mm256_storeu_si256((void *)to, _mm256_set_m128i(high, low));
}

INLINE __m512i join_halves(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE __m512i load_four_rows(const uint8_t *const rows[LANES], int lane, size_t offset) {
    return join_halves(load_two_rows(rows, lane, offset), load_two_rows(rows, lane + 8, offset));
}

INLINE void vec_gather_words(const uint8_t *const rows[LANES], size_t offset, vec_u words[4]) {
    __m512i a = load_four_rows(rows, 0, offset), b = load_four_rows(rows, 1, offset);
    __m512i c = load_four_rows(rows, 2, offset), d = load_four_rows(rows, 3, offset);
    __m512i ab_low = _mm512_unpacklo_epi32(a, b), ab_high = _mm512_unpackhi_epi32(a, b);
    __m512i cd_low = _mm512_unpacklo_epi32(c, d), cd_high = _mm512_unpackhi_epi32(c, d);
    words[0] = (vec_u)_mm512_unpacklo_epi64(ab_low, cd_low);
    words[1] = (vec_u)_mm512_unpackhi_epi64(ab_low, cd_low);
    words[2] = (vec_u)_mm512_unpacklo_epi64(ab_high, cd_high);
    words[3] = (vec_u)_mm512_unpackhi_epi64(ab_high, cd_high);
}

INLINE vec_u vec_gather(const uint32_t *table, const uint32_t indices[LANES]) {
    return (vec_u)join_halves(gather_eight(table, indices), gather_eight(table, indices + 8));
}

INLINE vec_u vec_look_up(const int8_t table[16], vec_u indices) {
    return (vec_u)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), (__m512i)indices);
}

INLINE vec_u vec_byte_pair(vec_u bytes, int index) {
    const vec_u lane_starts = (vec_u){0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101u;
    return (vec_u)_mm512_shuffle_epi8((__m512i)bytes,
                                      (__m512i)(lane_starts + (0x80018000u + 0x00020002u * index)));
}

INLINE vec_u dot_pair(vec_u bytes, int index) {
    return vec_byte_pair(bytes, index);
}

INLINE vec_i dot_add_pair(vec_i total, vec_u pair, const void *values) {
    return (vec_i)_mm512_dpwssd_epi32((__m512i)total, (__m512i)pair, (__m512i)vec_broadcast(values));
}

INLINE vec_u dot_add(vec_u partial, vec_u codes, const uint8_t *inputs, int quad) {
    return (vec_u)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)codes, (__m512i)vec_quad(inputs, quad));
}

INLINE vec_u vec_pin(vec_u value) {
    __asm__ volatile("" : "+v"(value));
    return value;
}

#include "cpu/kernels/wide_dots.h"
