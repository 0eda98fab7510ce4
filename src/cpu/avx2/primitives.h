// The primitives for AVX2 with FMA and F16C. portable/primitives.h says what each one does.
#pragma once

#define INSTRUCTION_SET avx2
#define LANES 8
#define HAS_DIRECT_BATCHES true

#include "cpu/kernels/vector_types.h"

#include <immintrin.h>

INLINE __m128i load_128(const void *from) {
    return _mm_loadu_si128(from);
}

INLINE __m128i load_64(const void *from) {
    int64_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return _mm_cvtsi64_si128(bytes);
}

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
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE void vec_sum_four(const vec_f values[4], float sums[4]) {
    vec_f low = _mm256_unpacklo_ps(values[0], values[1]) + _mm256_unpackhi_ps(values[0], values[1]);
    vec_f high = _mm256_unpacklo_ps(values[2], values[3]) + _mm256_unpackhi_ps(values[2], values[3]);
    vec_f all = _mm256_shuffle_ps(low, high, 0x44) + _mm256_shuffle_ps(low, high, 0xee);
    _mm_storeu_ps(sums, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
}

INLINE float vec_peak(vec_f values) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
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

INLINE __m256i load_two_rows(const uint8_t *const rows[LANES], int lane, size_t offset) {
    return _mm256_set_m128i(load_128(rows[lane + 4] + offset), load_128(rows[lane] + offset));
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

INLINE vec_u vec_gather(const uint32_t *table, vec_u indices) {
    return (vec_u)_mm256_i32gather_epi32((const int *)table, (__m256i)indices, 4);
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

INLINE vec_i vec_dot_pairs(vec_u a, vec_u b) {
    return (vec_i)_mm256_madd_epi16((__m256i)a, (__m256i)b);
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

INLINE vec_u dot_add(vec_u partial, vec_u codes, vec_u inputs) {
    return (vec_u)_mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs));
}

INLINE vec_u dot_scale(vec_u bytes, int index) {
    return (vec_u)_mm256_srai_epi16(shuffle_in_lanes(bytes, 0x00800080u + 0x01000100u * index), 8);
}

INLINE vec_i dot_finish(vec_u partial, vec_u scale) {
    return vec_dot_pairs(partial, scale);
}

INLINE vec_i dot_signed(vec_u codes, vec_u inputs) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes),
                                         _mm256_sign_epi8((__m256i)inputs, (__m256i)codes));
    return (vec_i)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

// Left alone, compilers reorder a chain of integer additions into a tree that spills every product.
INLINE vec_u vec_pin(vec_u value) {
    __asm__ volatile("" : "+x"(value));
    return value;
}
