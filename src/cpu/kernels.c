#include "cpu/kernels.h"

#include "cpu/grids.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern const struct kernels portable_kernels;

#ifdef HAVE_AVX2
#include <cpuid.h>

extern const struct kernels avx2_kernels;

static bool runs_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

#ifdef HAVE_AVX512
extern const struct kernels avx512_kernels;

static bool runs_avx512(void) {
    return runs_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef HAVE_NEON
#include "cpu/neon/detect.h"

extern const struct kernels neon_kernels;
#endif

const struct kernels *kernels_available(int index) {
    grids_load();
    if (index-- == 0) return &portable_kernels;
#ifdef HAVE_AVX2
    if (runs_avx2() && index-- == 0) return &avx2_kernels;
#endif
#ifdef HAVE_AVX512
    if (runs_avx512() && index-- == 0) return &avx512_kernels;
#endif
#ifdef HAVE_NEON
    if (runs_neon() && index-- == 0) return &neon_kernels;
#endif
    return NULL;
}

status kernels_choose(const struct kernels **kernels, struct error *error) {
    const char *wanted = getenv("CARAVAN_CPU_ISA");
    char names[128] = "";
    const struct kernels *candidate;
    *kernels = NULL;
    for (int index = 0; (candidate = kernels_available(index)); index++) {
        if (!wanted || !*wanted || strcmp(wanted, candidate->name) == 0) *kernels = candidate;
        size_t length = strlen(names);
        snprintf(names + length, sizeof names - length, "%s%s", index ? ", " : "", candidate->name);
    }
    if (*kernels) return STATUS_OK;
    return FAIL(error, STATUS_UNSUPPORTED,
                "CARAVAN_CPU_ISA=%s is not an instruction set of this processor; unset it or use one of: %s",
                wanted, names);
}
