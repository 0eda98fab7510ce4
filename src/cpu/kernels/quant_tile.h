// The arithmetic of integer products: one block of a few panels against a few inputs. Every tile does the
// same operations in the same order for each output, so the choice of tile never changes a result.
#pragma once

#include "cpu/kernels/grid_runs.h"
#include "cpu/kernels/quant_inputs.h"

#define MAX_TILE_PANELS 4
#define MAX_TILE_COLUMNS EXPANDED_COLUMNS

// All constant at each use.
struct tile {
    const struct unpacker *type;
    bool expanded; // the weights come from expand_block(), not straight from a panel
    int panels;
    int columns;
};

// An expanded block is whole vectors: the codes, the scales, the pairs of mins, and the factors.
INLINE int expanded_scales_at(const struct unpacker *type) {
    return type->block_size / 4;
}

INLINE int expanded_mins_at(const struct unpacker *type) {
    return expanded_scales_at(type) + (type->scales ? group_count(type) : 0);
}

INLINE int expanded_factors_at(const struct unpacker *type) {
    return expanded_mins_at(type) + (type->mins ? min_pair_count(type) : 0);
}

INLINE int factor_count(const struct unpacker *type) {
    return type->span_factor ? span_count(type) : 1;
}

INLINE size_t expanded_block_bytes(const struct unpacker *type) {
    return (expanded_factors_at(type) + factor_count(type) + (type->min_factor ? 1 : 0)) * VECTOR_BYTES;
}

// A block with a code book reaches these two as a struct grid_run, unless it is expanded. Its quads must be
// taken in order, with the same `held`.
INLINE vec_u block_codes(struct tile tile, const uint8_t *block, int quad, vec_u *held) {
    const struct unpacker *type = tile.type;
    if (tile.expanded) return vec_pin(word_at(block, 0, quad)); // or each column may load it again
    if (!type->codes) return grid_codes(type, (const void *)block, quad, held);
    return type->codes(block, quad) ^ (type->is_signed ? SIGNED_CODE_OFFSET * 0x01010101u : 0);
}

INLINE vec_u block_scale(struct tile tile, const uint8_t *block, int group) {
    if (!tile.type->scales) return dot_scale((vec_u){0} + 1, 0);
    if (tile.expanded) return word_at(block, 0, expanded_scales_at(tile.type) + group);
    if (!tile.type->codes) return grid_scale((const void *)block, group);
    vec_u scales = tile.type->scales(block, group / 4);
    if (tile.type->is_signed) return (vec_u)vec_signed_byte(scales, group % 4);
    return dot_scale(scales, group % 4);
}

INLINE vec_u block_min_pair(struct tile tile, const uint8_t *block, int pair) {
    if (!tile.type->mins) return dot_pair((vec_u){0} + 1, 0);
    if (tile.expanded) return word_at(block, 0, expanded_mins_at(tile.type) + pair);
    return dot_pair(tile.type->mins(block, pair / 2), pair % 2);
}

INLINE vec_f block_factor(struct tile tile, const uint8_t *block, int index) {
    if (tile.expanded) return (vec_f)word_at(block, 0, expanded_factors_at(tile.type) + index);
    return tile.type->span_factor ? tile.type->span_factor(block, index) : tile.type->factor(block);
}

INLINE vec_f block_min_factor(struct tile tile, const uint8_t *block) {
    if (tile.expanded) return (vec_f)word_at(block, 0, expanded_factors_at(tile.type) + 1);
    return tile.type->min_factor(block);
}

// The codes and scales of `count` weights from weight `first` on, which `from` starts with.
INLINE void expand_codes(const struct unpacker *type, const uint8_t *restrict from, int first, int count,
                         vec_u *restrict to) {
    const struct tile tile = {.type = type};
    vec_u held = {0}, *codes = to + first / 4,
          *scales = to + expanded_scales_at(type) + first / type->group_size;
    UNROLL_LONG for (int quad = 0; quad < count / 4; quad++) codes[quad] =
        block_codes(tile, from, quad, &held);
    if (!type->scales) return;
    UNROLL_LONG for (int i = 0; i < count / type->group_size; i++) scales[i] = block_scale(tile, from, i);
}

// Unpacks a block once, for many inputs to use.
INLINE void expand_block(const struct unpacker *type, const uint8_t *block, vec_u *to) {
    const struct tile tile = {.type = type};
    if (type->codes) {
        expand_codes(type, block, 0, type->block_size, to);
    } else {
        struct grid_run runs[GRID_RUNS];
        read_grid_runs(type, block, runs);
        KEEP_LOOP for (int run = 0; run < GRID_RUNS; run++)
            expand_codes(type, (const void *)&runs[run], 32 * run, 32, to);
    }
    to += expanded_mins_at(type);
    if (type->mins) {
        UNROLL_LONG for (int i = 0; i < min_pair_count(type); i++) *to++ = block_min_pair(tile, block, i);
    }
    UNROLL_LONG for (int i = 0; i < factor_count(type); i++) *to++ = (vec_u)block_factor(tile, block, i);
    if (type->min_factor) *to = (vec_u)block_min_factor(tile, block);
}

// They declare `p` and `c`.
#define FOR_EACH_PANEL(tile) UNROLL for (int p = 0; p < (tile).panels; p++)
#define FOR_EACH_COLUMN(tile) UNROLL for (int c = 0; c < (tile).columns; c++)

INLINE vec_f input_scale(struct tile tile, const uint8_t *input, int index) {
    return (vec_f)vec_broadcast(input + input_scale_at(tile.type, index));
}

// Adds to the block's integer totals or, if the span has a factor of its own, straight to the sums. `place`
// is the span's index in `blocks`.
INLINE void add_span(struct tile tile, const uint8_t *const blocks[], const uint8_t *const inputs[], int span,
                     int place, vec_i totals[][MAX_TILE_COLUMNS], vec_f sums[][MAX_TILE_COLUMNS]) {
    const struct unpacker *type = tile.type;
    const int first = span * span_size(type);
    vec_u partials[MAX_TILE_PANELS][MAX_TILE_COLUMNS], held[MAX_TILE_PANELS];
    FOR_EACH_COLUMN(tile) {
        vec_u start = code_offset(type) ? vec_broadcast(inputs[c] + input_word_at(type, span)) : (vec_u){0};
        FOR_EACH_PANEL(tile) partials[p][c] = start;
    }
    UNROLL for (int quad = 0; quad < span_size(type) / 4; quad++) {
        vec_u codes[MAX_TILE_PANELS];
        FOR_EACH_PANEL(tile)
        codes[p] = block_codes(tile, blocks[p], place * (span_size(type) / 4) + quad, &held[p]);
        FOR_EACH_COLUMN(tile) FOR_EACH_PANEL(tile) {
            partials[p][c] =
                vec_pin(type->is_signed ? dot_add_signed(partials[p][c], codes[p], inputs[c] + first, quad)
                                        : dot_add(partials[p][c], codes[p], inputs[c] + first, quad));
        }
    }
    FOR_EACH_PANEL(tile) {
        vec_u scale = block_scale(tile, blocks[p], place / (type->group_size / span_size(type)));
        FOR_EACH_COLUMN(tile) {
            vec_i scaled = !type->is_signed ? dot_finish(partials[p][c], scale)
                           : type->scales   ? (vec_i)(partials[p][c] * scale)
                                            : (vec_i)partials[p][c];
            if (type->span_factor) {
                vec_f value = vec_to_float(scaled) * block_factor(tile, blocks[p], span);
                sums[p][c] = vec_fma(value, input_scale(tile, inputs[c], first), sums[p][c]);
            } else {
                totals[p][c] = (vec_i)vec_pin((vec_u)totals[p][c] + (vec_u)scaled);
            }
        }
    }
}

INLINE vec_f min_term(struct tile tile, const uint8_t *block, const uint8_t *input) {
    vec_i total = {0};
    UNROLL for (int pair = 0; pair < min_pair_count(tile.type); pair++) {
        total =
            dot_add_pair(total, block_min_pair(tile, block, pair), input + input_word_at(tile.type, pair));
    }
    return vec_to_float(total);
}

// What to fetch from memory during a block, a little with each span: `bytes` at `offset` in each stream.
struct fetch {
    const uint8_t *const *streams;
    size_t offset;
    int stream_count; // constant
    int bytes;        // constant
};

// Step `step` of a loop that stays a loop.
INLINE void fetch_step(struct fetch fetch, int step, int step_count) {
    const int bytes = fetch.bytes / step_count;
    UNROLL for (int at = 0; at < bytes; at += CACHE_LINE_BYTES) {
        UNROLL for (int s = 0; s < fetch.stream_count; s++)
            prefetch(fetch.streams[s], fetch.offset + step * bytes + at);
    }
}

INLINE void add_block(struct tile tile, const uint8_t *const blocks[], const uint8_t *const inputs[],
                      struct fetch fetch, vec_f sums[][MAX_TILE_COLUMNS]) {
    const struct unpacker *type = tile.type;
    const int spans = span_count(type), runs = type->block_size / 32, run_spans = spans / runs;
    vec_i totals[MAX_TILE_PANELS][MAX_TILE_COLUMNS];
    FOR_EACH_PANEL(tile) FOR_EACH_COLUMN(tile) totals[p][c] = (vec_i){0};
    if (tile.expanded) {
        // Unrolled, this loop runs slower: fetching its instructions becomes the limit.
        KEEP_LOOP for (int span = 0; span < spans; span++) {
            fetch_step(fetch, span, spans);
            add_span(tile, blocks, inputs, span, span, totals, sums);
        }
    } else if (!type->codes) {
        struct grid_run spread[GRID_RUNS];
        read_grid_runs(type, blocks[0], spread);
        KEEP_LOOP for (int run = 0; run < runs; run++) {
            const uint8_t *const from[MAX_TILE_PANELS] = {(const void *)&spread[run]};
            fetch_step(fetch, run, runs);
            UNROLL for (int i = 0; i < run_spans; i++)
                add_span(tile, from, inputs, run * run_spans + i, i, totals, sums);
        }
    } else {
        const int fetches = ((fetch.bytes - 1) / CACHE_LINE_BYTES + 1) * fetch.stream_count;
        UNROLL_LONG for (int run = 0; run < runs; run++) {
            UNROLL for (int i = 0; i < run_spans; i++) {
                const int span = run * run_spans + i, end = (span + 1) * fetches / spans;
                UNROLL_LONG for (int f = span * fetches / spans; f < end; f++) {
                    prefetch(fetch.streams[f % fetch.stream_count],
                             fetch.offset + f / fetch.stream_count * CACHE_LINE_BYTES);
                }
                add_span(tile, blocks, inputs, span, span, totals, sums);
            }
        }
    }
    if (type->span_factor) return;
    FOR_EACH_PANEL(tile) FOR_EACH_COLUMN(tile) {
        vec_f value = vec_to_float(totals[p][c]) * block_factor(tile, blocks[p], 0);
        if (type->min_factor) {
            value = vec_fma(-min_term(tile, blocks[p], inputs[c]), block_min_factor(tile, blocks[p]), value);
        }
        sums[p][c] = vec_fma(value, input_scale(tile, inputs[c], 0), sums[p][c]);
    }
}
