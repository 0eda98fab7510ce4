// How fast the machine multiplies and adds 8-bit integers held in registers: the limit on prefill.
#pragma once

typedef struct {
    double per_second;
    const char *instruction; // NULL, with a rate of zero, on a processor that has none of those tried
} multiply_limit;

multiply_limit multiply_limit_measure(int threads);
