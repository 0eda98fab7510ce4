// The kernels of one instruction set. They trust their arguments, never allocate, and touch no byte outside
// the ranges they are given. A result never depends on how a job was cut into parts.
#pragma once

#include "base/status.h"

#include <ggml.h>

#include <stdbool.h>
#include <stdint.h>

#define PRODUCT_MAX_COLUMNS 512
#define PRODUCT_SCRATCH_BYTES ((size_t)192 << 10)

// Parts [first, end) of a job cut into `count`. Which rows those are is the kernel's choice.
struct parts {
    int64_t first, end, count;
};

#define ALL_PARTS ((struct parts){0, 1, 1})

// The same parts of a job that has `count` units.
static inline struct parts parts_of(struct parts parts, int64_t count) {
    return (struct parts){count * parts.first / parts.count, count * parts.end / parts.count, count};
}

// outputs[c][first_row + r] = row r of the weights . inputs[c]
struct product_job {
    const uint8_t *weights;
    size_t row_stride;
    int64_t row_count;
    int64_t depth;
    int column_count;
    const void *const *inputs;
    float *const *outputs;
    int64_t first_row;
    struct parts parts;
    uintptr_t ahead; // 0, or the address of as many bytes as the rows hold, for float kernels to prefetch
    void *scratch;   // PRODUCT_SCRATCH_BYTES, aligned to 64
};

// Integer products on panels (see kernels/panels.h), with inputs rounded to 8 bits.
struct quant_kernels {
    size_t (*input_bytes)(int64_t depth);
    void (*quantize)(const float *values, void *input, int64_t depth);
    // Makes a whole panel from 1 to `lanes` rows.
    void (*interleave)(const uint8_t *rows, size_t row_stride, int row_count, size_t row_bytes,
                       uint8_t *panel);
    // Copies rows of a panel out, in the standard layout.
    void (*extract)(const uint8_t *panel, size_t row_bytes, int first_row, int row_count, uint8_t *rows);
    // The weights are whole panels, whatever the row count.
    void (*multiply)(const struct product_job *job);
};

#define STRIP_ROWS 256
#define BAND_PANELS 8

struct slab {
    uint8_t *data;
    int64_t row_count; // a multiple of STRIP_ROWS
    size_t row_bytes;
};

// Integer products on slabs (see kernels/slabs.h). They give the same bits as those on panels.
struct sparse_kernels {
    // Both copy one band, between its consecutive panels and its slab.
    void (*pack)(const uint8_t *panels, int64_t band, struct slab slab);
    void (*unpack)(struct slab slab, int64_t band, uint8_t *panels);
    // Appends to a quantised input a list of where it is not zero. Both together take at most `listed_bytes`.
    size_t (*listed_bytes)(int64_t depth);
    void (*list)(void *input, int64_t depth);
    // The weights are one slab, and the inputs are listed. Always the whole job.
    void (*multiply)(const struct product_job *job);
    // With this share of its values live, one more input costs as much as it does on panels.
    float even_density;
};

// Float arithmetic on rows in the standard layout. Inputs are floats.
struct float_kernels {
    void (*to_float)(const void *row, float *values, int64_t count);
    void (*from_float)(const float *values, void *row, int64_t count); // may be NULL
    void (*multiply)(const struct product_job *job);
    // outputs[c][0 .. depth) += the sum over r of inputs[c][r] * row r; always the whole job
    void (*accumulate)(const struct product_job *job);
};

enum arithmetic { ARITHMETIC_ADD, ARITHMETIC_SUBTRACT, ARITHMETIC_MULTIPLY, ARITHMETIC_DIVIDE };

struct activation {
    enum {
        ACTIVATION_RELU,
        ACTIVATION_SIGMOID,
        ACTIVATION_TANH,
        ACTIVATION_SILU,
        ACTIVATION_GELU,
        ACTIVATION_GELU_QUICK,
        ACTIVATION_SOFTPLUS,
        ACTIVATION_SQUARE,
        ACTIVATION_CLAMP,
        ACTIVATION_CLAMPED_SILU,
    } kind;
    float alpha, limit; // of ACTIVATION_CLAMPED_SILU; the lower and upper bounds of ACTIVATION_CLAMP
};

// score = soft_cap * tanh(value * scale / soft_cap) + slope * mask
struct score_bias {
    float scale;
    float soft_cap; // 0 for none
    float slope;
    const void *mask; // may be NULL
    bool mask_is_half;
};

#define SORT_MAX_VALUES 1024

// `out` may be the same row as an input.
struct row_kernels {
    // `b` holds `count` values, or just one if `b_is_scalar`.
    void (*combine)(enum arithmetic kind, float *out, const float *a, const float *b, bool b_is_scalar,
                    int64_t count);
    void (*scale)(float *out, const float *in, float factor, float bias, int64_t count);
    void (*add_scaled)(float *out, const float *in, float factor, int64_t count);
    // Of the values, or of their squares.
    float (*sum)(const float *in, bool squared, int64_t count);
    // The indices of at most SORT_MAX_VALUES values, in order. Equal values keep theirs.
    void (*sort)(int32_t *indices, const float *in, bool descends, int64_t count);
    // Divides by the root mean square, after taking off the mean if `centered`. `weights` may be NULL.
    void (*normalize)(float *out, const float *in, const float *weights, bool centered, float epsilon,
                      int64_t count);
    // `gates` may be NULL.
    void (*activate)(struct activation activation, float *out, const float *in, const float *gates,
                     int64_t count);
    // Both turn `count` values by a cosine and a signed sine each. A value's partner is its neighbour, or
    // lies half the count away.
    void (*rotate_neighbours)(float *out, const float *in, const float *cosines, const float *sines,
                              int64_t count);
    void (*rotate_halves)(float *out, const float *in, const float *cosines, const float *sines,
                          int64_t count);
    // Returns the largest score.
    float (*score)(float *out, const float *in, const struct score_bias *bias, int64_t count);
    // Replaces each score by exp(score - peak), and returns their sum.
    float (*exponentiate)(float *scores, float peak, int64_t count);
};

#define CONVOLUTION_MAX_TAPS 4

// outputs[step][channel] = the channel's filter . its signal from `step` on
struct convolution {
    const uint8_t *signals, *filters; // a row of floats for each channel
    size_t signal_stride, filter_stride;
    float *outputs;
    size_t output_stride; // in floats
    int64_t channel_count, step_count, tap_count;
};

// One token's update of consecutive rows of a recurrent state. For each row r:
//     row = before[r] * decays;  after[r] = row + key * rate * (values[r] - (corrects ? row . key : 0))
//     outputs[r] = after[r] . query * output_scale
struct state_step {
    const float *before;
    float *after; // may be `before`
    int64_t row_count, width;
    const float *query, *key, *decays, *values;
    float *outputs;
    float rate, output_scale;
    bool corrects; // as the delta rule does
};

struct recurrent_kernels {
    void (*convolve)(const struct convolution *job);
    void (*update)(const struct state_step *step);
};

struct kernels {
    const char *name;
    int lanes;
    const struct quant_kernels *quant;   // by ggml type; all NULL where the type is not covered
    const struct float_kernels *floats;  // likewise
    const struct sparse_kernels *sparse; // likewise
    const struct row_kernels *rows;
    const struct recurrent_kernels *recurrent;
};

// The sets that this processor runs, from the portable one at index 0 to the best; NULL past the last.
const struct kernels *kernels_available(int index);

// The best set, or the one that CARAVAN_CPU_ISA names.
MUST_CHECK status kernels_choose(const struct kernels **kernels, struct error *error);
