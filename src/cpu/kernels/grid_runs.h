// Reading a block that has a code book. Its fields are first spread out in memory, which makes every run of
// 32 weights alike, for a loop short enough to stay decoded. An index is also cheaper to load than to take
// out of a register, as long as it was stored well before.
#pragma once

#include "cpu/kernels/unpacker.h"

#define GRID_RUNS 8

struct grid_run {
    vec_u signs;
    vec_u scales[2]; // as dot_finish() takes them
    uint32_t indices[8][LANES];
};

INLINE void read_grid_runs(const struct unpacker *type, const uint8_t *restrict block,
                           struct grid_run *restrict runs) {
    const int entries = 32 / type->grid.entry_size, groups = 32 / type->group_size;
    UNROLL_LONG for (int run = 0; run < GRID_RUNS; run++) {
        UNROLL_LONG for (int i = 0; i < entries; i++) {
            vec_store_words(runs[run].indices[i], type->grid.index(block, run * entries + i));
        }
        runs[run].signs = type->grid.signs(block, run);
        UNROLL_LONG for (int i = 0; i < groups; i++) {
            int group = run * groups + i;
            runs[run].scales[i] = dot_scale(type->scales(block, group / 4), group % 4);
        }
    }
}

INLINE vec_u grid_scale(const struct grid_run *run, int group) {
    return run->scales[group];
}

// An even quad leaves in `held` what the next one shares with it.
INLINE vec_u grid_codes(const struct unpacker *type, const struct grid_run *run, int quad, vec_u *held) {
    if (quad % 2 == 0) {
        *held = run->signs << (3 - quad / 2) & 0x88888888u;
        if (type->grid.entry_size == 8) {
            *held |= vec_gather(type->grid.entries, run->indices[quad / 2]);
        } else {
            *held |= vec_gather(type->grid.entries, run->indices[quad]) |
                     vec_gather(type->grid.entries, run->indices[quad + 1]) << 4;
        }
    }
    return vec_look_up(type->grid.codes, bits(*held, quad % 2 * 4, 4, 0));
}
