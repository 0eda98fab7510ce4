#include "multiply.h"

#include "team.h"

#include <stddef.h>

#ifdef __x86_64__
#include <immintrin.h>

// Enough independent sums to hide the instructions' latency, and few enough to stay in registers.
enum { SUMS = 12, STEPS = 1 << 23, TRIALS = 8 };

// The empty assembly statements keep the compiler from hoisting or dropping the products.
__attribute__((target("avx2"))) static void multiply_avx2(const void *context, int thread) {
    (void)context;
    __m256i bytes = _mm256_set1_epi8((char)thread), sums[SUMS] = {0};
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll SUMS
        for (int i = 0; i < SUMS; i++) {
            __asm__ volatile("" : "+x"(bytes));
            sums[i] = _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(bytes, bytes));
            __asm__ volatile("" : "+x"(sums[i]));
        }
    }
}

__attribute__((target("avx512f,avx512vnni"))) static void multiply_vnni(const void *context, int thread) {
    (void)context;
    __m512i bytes = _mm512_set1_epi8((char)thread), sums[SUMS] = {0};
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll SUMS
        for (int i = 0; i < SUMS; i++) __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sums[i]) : "v"(bytes));
    }
}

static multiply_limit measure(int threads, team_job *job, size_t vector_bytes, const char *instruction) {
    double products = (double)vector_bytes * SUMS * STEPS * threads;
    return (multiply_limit){products / team_best_seconds(threads, TRIALS, job, NULL), instruction};
}
#endif

multiply_limit multiply_limit_measure(int threads) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vnni"))
        return measure(threads, multiply_vnni, sizeof(__m512i), "vpdpbusd");
    if (__builtin_cpu_supports("avx2")) return measure(threads, multiply_avx2, sizeof(__m256i), "vpmaddubsw");
#endif
    (void)threads;
    return (multiply_limit){0};
}
