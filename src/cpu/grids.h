// The code books of the IQ1, IQ2 and IQ3 types, in the form that the kernels look up. They are read out of
// the loaded ggml, by having it decode one block for each entry.
//
// An entry holds the level of each weight, counted from the lowest: weights 0 to 3 in the low nibbles of its
// bytes, and weights 4 to 7, if it has them, in the high nibbles.
#pragma once

#include <stdint.h>

struct grids {
    uint32_t iq1[2048];
    uint32_t iq2_xxs[256];
    uint32_t iq2_xs[512];
    uint32_t iq2_s[1024];
    uint32_t iq3_xxs[256];
    uint32_t iq3_s[512];
};

extern struct grids grids;

// Any thread may call it, any number of times.
void grids_load(void);
