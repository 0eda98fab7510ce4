// The steps of recurrent layers: a short convolution along time, and the update of a state.
#include "cpu/kernels/table.h"

#define TILE_ROWS 4

// Values [at, at + 4) of each lane's row, as far as `count` goes.
INLINE void load_columns(const uint8_t *const rows[LANES], int64_t at, int64_t count, vec_u columns[4]) {
    if (count >= 4) {
        vec_gather_words(rows, at * sizeof(float), columns);
        return;
    }
    uint32_t words[4][LANES] = {{0}};
    for (int i = 0; i < count; i++) {
        for (int lane = 0; lane < LANES; lane++) memcpy(&words[i][lane], rows[lane] + (at + i) * 4, 4);
    }
    memcpy(columns, words, sizeof words);
}

// A channel to a lane.
static void convolve(const struct convolution *job) {
    for (int64_t first = 0; first < job->channel_count; first += LANES) {
        const uint8_t *signals[LANES], *filters[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            int64_t channel = MIN(first + lane, job->channel_count - 1);
            signals[lane] = job->signals + channel * job->signal_stride;
            filters[lane] = job->filters + channel * job->filter_stride;
        }
        vec_u weights[4], values[4];
        load_columns(filters, 0, job->tap_count, weights);
        for (int64_t step = 0; step < job->step_count; step++) {
            load_columns(signals, step, job->tap_count, values);
            vec_f sum = {0};
            UNROLL for (int i = 0; i < 4; i++) sum = vec_fma((vec_f)values[i], (vec_f)weights[i], sum);
            vec_store_some(job->outputs + step * job->output_stride + first, sum, job->channel_count - first);
        }
    }
}

// Each row of the state decays, is corrected towards its value along the key, and is read by the query.
INLINE void update_rows(const struct state_step *step, int64_t first, int rows) {
    const int64_t width = step->width;
    const float *before = step->before + first * width, *key = step->key, *query = step->query;
    const float *decays = step->decays;
    float *after = step->after + first * width, sums[TILE_ROWS];
    vec_f partials[TILE_ROWS] = {{0}}, corrections[TILE_ROWS];
    FOR_EACH_VECTOR(step->corrects ? width : 0, {
        vec_f decayed_key = vec_load_some(key + at, some) * vec_load_some(decays + at, some);
        UNROLL for (int r = 0; r < rows; r++) {
            partials[r] = vec_fma(vec_load_some(before + r * width + at, some), decayed_key, partials[r]);
        }
    });
    vec_sum_four(partials, sums);
    UNROLL for (int r = 0; r < rows; r++) {
        corrections[r] = vec_splat((step->values[first + r] - sums[r]) * step->rate);
        partials[r] = (vec_f){0};
    }
    FOR_EACH_VECTOR(width, {
        vec_f keys = vec_load_some(key + at, some), queries = vec_load_some(query + at, some);
        vec_f decay = vec_load_some(decays + at, some);
        UNROLL for (int r = 0; r < rows; r++) {
            vec_f state = vec_fma(keys, corrections[r], vec_load_some(before + r * width + at, some) * decay);
            vec_store_some(after + r * width + at, state, some);
            partials[r] = vec_fma(state, queries, partials[r]);
        }
    });
    vec_sum_four(partials, sums);
    UNROLL for (int r = 0; r < rows; r++) step->outputs[first + r] = sums[r] * step->output_scale;
}

static void update(const struct state_step *step) {
    int64_t row = 0;
    for (; row + TILE_ROWS <= step->row_count; row += TILE_ROWS) update_rows(step, row, TILE_ROWS);
    for (; row < step->row_count; row++) update_rows(step, row, 1);
}

const struct recurrent_kernels OF_THIS_SET(recurrent_kernels) = {convolve, update};
