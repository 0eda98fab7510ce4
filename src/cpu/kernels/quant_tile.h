// The arithmetic of integer products: one block of a few panels against a few inputs. Every tile does the
// same operations in the same order for each output, so the choice of tile never changes a result.
#pragma once

#include "cpu/kernels/quant_inputs.h"

#define MAX_TILE_PANELS 4
#define MAX_TILE_COLUMNS 4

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
    return type->span_factor ? type->block_size / type->span : 1;
}

INLINE size_t expanded_block_bytes(const struct unpacker *type) {
    return (expanded_factors_at(type) + factor_count(type) + (type->min_factor ? 1 : 0)) * VECTOR_BYTES;
}

INLINE vec_u block_codes(struct tile tile, const uint8_t *block, int quad) {
    return tile.expanded ? word_at(block, 0, quad) : tile.type->codes(block, quad);
}

INLINE vec_u block_scale(struct tile tile, const uint8_t *block, int group) {
    if (!tile.type->scales) return dot_scale((vec_u){0} + 1, 0);
    if (tile.expanded) return word_at(block, 0, expanded_scales_at(tile.type) + group);
    vec_u scales = tile.type->scales(block, group / 4);
    if (tile.type->is_signed) return (vec_u)((vec_i)(scales << (24 - group % 4 * 8)) >> 24);
    return dot_scale(scales, group % 4);
}

INLINE vec_u block_min_pair(struct tile tile, const uint8_t *block, int pair) {
    if (!tile.type->mins) return (vec_u){0} + 1;
    if (tile.expanded) return word_at(block, 0, expanded_mins_at(tile.type) + pair);
    return vec_byte_pair(tile.type->mins(block, pair / 2), pair % 2);
}

INLINE vec_f block_factor(struct tile tile, const uint8_t *block, int index) {
    if (tile.expanded) return (vec_f)word_at(block, 0, expanded_factors_at(tile.type) + index);
    return tile.type->span_factor ? tile.type->span_factor(block, index) : tile.type->factor(block);
}

INLINE vec_f block_min_factor(struct tile tile, const uint8_t *block) {
    if (tile.expanded) return (vec_f)word_at(block, 0, expanded_factors_at(tile.type) + 1);
    return tile.type->min_factor(block);
}

// Unpacks a block once, for many inputs to use.
INLINE void expand_block(const struct unpacker *type, const uint8_t *block, vec_u *to) {
    struct tile tile = {.type = type};
    // Two at a time, since neighbours often share work that a store in between would make the compiler
    // repeat.
    UNROLL_LONG for (int quad = 0; quad < type->block_size / 4; quad += 2) {
        vec_u first = block_codes(tile, block, quad), second = block_codes(tile, block, quad + 1);
        *to++ = first;
        *to++ = second;
    }
    if (type->scales) {
        UNROLL_LONG for (int i = 0; i < group_count(type); i++) *to++ = block_scale(tile, block, i);
    }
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

// Adds to the block's integer totals or, if the span has a factor of its own, straight to the sums.
INLINE void add_span(struct tile tile, const uint8_t *const blocks[], const uint8_t *const inputs[], int span,
                     vec_i totals[][MAX_TILE_COLUMNS], vec_f sums[][MAX_TILE_COLUMNS]) {
    const struct unpacker *type = tile.type;
    vec_u partials[MAX_TILE_PANELS][MAX_TILE_COLUMNS];
    FOR_EACH_COLUMN(tile) {
        vec_u start = type->offset ? vec_broadcast(inputs[c] + input_word_at(type, span)) : (vec_u){0};
        FOR_EACH_PANEL(tile) partials[p][c] = start;
    }
    UNROLL for (int i = 0; i < type->span / 4; i++) {
        int quad = span * (type->span / 4) + i;
        vec_u codes[MAX_TILE_PANELS];
        FOR_EACH_PANEL(tile) codes[p] = block_codes(tile, blocks[p], quad);
        FOR_EACH_COLUMN(tile) {
            vec_u four = vec_broadcast(inputs[c] + (size_t)4 * quad);
            FOR_EACH_PANEL(tile) {
                partials[p][c] = vec_pin(type->is_signed ? partials[p][c] + (vec_u)dot_signed(codes[p], four)
                                                         : dot_add(partials[p][c], codes[p], four));
            }
        }
    }
    FOR_EACH_PANEL(tile) {
        vec_u scale = block_scale(tile, blocks[p], span * type->span / type->group_size);
        FOR_EACH_COLUMN(tile) {
            vec_i scaled = !type->is_signed ? dot_finish(partials[p][c], scale)
                           : type->scales   ? (vec_i)(partials[p][c] * scale)
                                            : (vec_i)partials[p][c];
            if (type->span_factor) {
                vec_f value = vec_to_float(scaled) * block_factor(tile, blocks[p], span);
                sums[p][c] = vec_fma(value, input_scale(tile, inputs[c], span * type->span), sums[p][c]);
            } else {
                totals[p][c] = (vec_i)vec_pin((vec_u)totals[p][c] + (vec_u)scaled);
            }
        }
    }
}

INLINE vec_f min_term(struct tile tile, const uint8_t *block, const uint8_t *input) {
    vec_i total = {0};
    UNROLL for (int pair = 0; pair < min_pair_count(tile.type); pair++) {
        vec_u sums = vec_broadcast(input + input_word_at(tile.type, pair));
        total += vec_dot_pairs(block_min_pair(tile, block, pair), sums);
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

INLINE void add_block(struct tile tile, const uint8_t *const blocks[], const uint8_t *const inputs[],
                      struct fetch fetch, vec_f sums[][MAX_TILE_COLUMNS]) {
    const struct unpacker *type = tile.type;
    const int spans = type->block_size / type->span;
    vec_i totals[MAX_TILE_PANELS][MAX_TILE_COLUMNS];
    FOR_EACH_PANEL(tile) FOR_EACH_COLUMN(tile) totals[p][c] = (vec_i){0};
    if (tile.expanded) {
        // Unrolled, this loop runs slower: fetching its instructions becomes the limit.
        KEEP_LOOP for (int span = 0; span < spans; span++) {
            const int bytes = fetch.bytes / spans;
            UNROLL for (int at = 0; at < bytes; at += CACHE_LINE_BYTES) {
                UNROLL for (int s = 0; s < fetch.stream_count; s++) {
                    prefetch(fetch.streams[s], fetch.offset + span * bytes + at);
                }
            }
            add_span(tile, blocks, inputs, span, totals, sums);
        }
    } else {
        const int fetches = ((fetch.bytes - 1) / CACHE_LINE_BYTES + 1) * fetch.stream_count;
        UNROLL_LONG for (int span = 0; span < spans; span++) {
            const int end = (span + 1) * fetches / spans;
            UNROLL_LONG for (int i = span * fetches / spans; i < end; i++) {
                prefetch(fetch.streams[i % fetch.stream_count],
                         fetch.offset + i / fetch.stream_count * CACHE_LINE_BYTES);
            }
            add_span(tile, blocks, inputs, span, totals, sums);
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
