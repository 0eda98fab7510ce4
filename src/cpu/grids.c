#include "cpu/grids.h"

#include "base/alloc.h"

#include <ggml.h>

#include <math.h>
#include <pthread.h>
#include <string.h>

struct grids grids;

// In each of these types a block starts with its factor and the low byte of its first index.
static const struct probe {
    enum ggml_type type;
    uint32_t *entries;
    int entry_count;
    int width;
    int high_bits_at;   // the offset of the byte that starts with the rest of that index
    float lowest, step; // of the levels, under a factor of 1 and scale bits of 0
} probes[] = {
    {GGML_TYPE_IQ1_S, grids.iq1, COUNT_OF(grids.iq1), 8, 34, -0.875f, 1.0f},
    {GGML_TYPE_IQ2_XXS, grids.iq2_xxs, COUNT_OF(grids.iq2_xxs), 8, 3, 1.0f, 2.125f},
    {GGML_TYPE_IQ2_XS, grids.iq2_xs, COUNT_OF(grids.iq2_xs), 8, 3, 1.0f, 2.125f},
    {GGML_TYPE_IQ2_S, grids.iq2_s, COUNT_OF(grids.iq2_s), 8, 66, 1.0f, 2.125f},
    {GGML_TYPE_IQ3_XXS, grids.iq3_xxs, COUNT_OF(grids.iq3_xxs), 4, 3, 1.0f, 2.0f},
    {GGML_TYPE_IQ3_S, grids.iq3_s, COUNT_OF(grids.iq3_s), 4, 66, 1.0f, 2.0f},
};

static uint32_t read_entry(const struct probe *probe, int index) {
    _Alignas(4) uint8_t block[128] = {0};
    float values[256];
    ggml_fp16_t one = ggml_fp32_to_fp16(1.0f);
    memcpy(block, &one, sizeof one);
    block[sizeof one] = (uint8_t)index;
    block[probe->high_bits_at] = (uint8_t)(index >> 8);
    ggml_get_type_traits(probe->type)->to_float(block, values, COUNT_OF(values));
    uint32_t entry = 0;
    for (int i = 0; i < probe->width; i++) {
        entry |= (uint32_t)lroundf((values[i] - probe->lowest) / probe->step) << (i % 4 * 8 + i / 4 * 4);
    }
    return entry;
}

static void read_grids(void) {
    for (const struct probe *probe = probes; probe < probes + COUNT_OF(probes); probe++) {
        for (int index = 0; index < probe->entry_count; index++)
            probe->entries[index] = read_entry(probe, index);
    }
}

void grids_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_grids);
}
