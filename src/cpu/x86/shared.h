// The steps on 128 and 256 bits from which the primitives of every x86 instruction set are made.
#pragma once

#include <immintrin.h>

INLINE __m128i load_128(const void *from) {
    return _mm_loadu_si128(from);
}

INLINE __m128i load_64(const void *from) {
    int64_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return _mm_cvtsi64_si128(bytes);
}

INLINE __m256i load_two_rows(const uint8_t *const rows[], int lane, size_t offset) {
    return _mm256_set_m128i(load_128(rows[lane + 4] + offset), load_128(rows[lane] + offset));
}

INLINE __m128 add_halves(__m256 values) {
    return _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
}

INLINE float sum_of_eight(__m256 values) {
    __m128 four = add_halves(values), two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE float peak_of_eight(__m256 values) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE __m128i gather_four(const uint32_t *table, const uint32_t indices[4]) {
    __m128i entries = _mm_cvtsi32_si128((int)table[indices[0]]);
    entries = _mm_insert_epi32(entries, (int)table[indices[1]], 1);
    entries = _mm_insert_epi32(entries, (int)table[indices[2]], 2);
    return _mm_insert_epi32(entries, (int)table[indices[3]], 3);
}

// The gather instruction is microcoded on AMD's processors, and on many of Intel's since their fix for
// Downfall.
INLINE __m256i gather_eight(const uint32_t *table, const uint32_t indices[8]) {
    return _mm256_set_m128i(gather_four(table, indices + 4), gather_four(table, indices));
}
