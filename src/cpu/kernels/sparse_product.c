// Products that read only the columns of a slab whose input is not zero. A block's integer total is the one
// that the dense kernels find, and goes through the same float steps, so the results are the same bits.
#include "cpu/kernels/quant_tile.h"
#include "cpu/kernels/slabs.h"
#include "cpu/kernels/table.h"

// X(ggml type, unpacker, the other members of its sparse_type)
// clang-format off
#define FOR_EACH_SPARSE_TYPE(X) \
    X(Q4_0, q4_0, 2, {2, 16, 4}) \
    X(Q4_1, q4_1, 4, {4, 16, 4}) \
    X(Q5_0, q5_0, 2, {6, 16, 4}, .high = {2, 1, 1}) \
    X(Q5_1, q5_1, 4, {8, 16, 4}, .high = {4, 1, 1}) \
    X(Q8_0, q8_0, 2, {2, 32, 8}) \
    X(IQ4_NL, iq4_nl, 2, {2, 16, 4}, .levels = iq4_levels) \
    X(IQ4_XS, iq4_xs, 8, {8, 16, 4}, .levels = iq4_levels) \
    X(MXFP4, mxfp4, 1, {1, 16, 4}, .levels = mxfp4_levels) \
    X(Q2_K, q2_k, 16, {16, 32, 2}) \
    X(Q3_K, q3_k, 0, {32, 32, 2}, .high = {0, 32, 1}) \
    X(Q4_K, q4_k, 16, {16, 32, 4}) \
    X(Q5_K, q5_k, 16, {48, 32, 4}, .high = {16, 32, 1}) \
    X(Q6_K, q6_k, 16, {0, 64, 4}, .high = {128, 32, 2})
// clang-format on

#define QUADS_AHEAD 12
#define INPUT_AHEAD_BYTES 768
#define STRIP_PANELS (STRIP_ROWS / LANES)
#define STRIP_RUN_BYTES ((size_t)STRIP_ROWS / 2)
#define PASS_COLUMNS 32

// Up to four weights of one group, with inputs that are not zero. Spare places have an input of zero.
// An input's list follows it, and ends in QUADS_AHEAD quads of NO_BLOCK.
struct quad {
    uint8_t inputs[4];
    uint32_t start; // as dot_start() gives
    uint16_t block;
    uint16_t group;
    uint16_t first_bits[2][4]; // of each weight's low and high bits
};

#define NO_BLOCK UINT16_MAX

INLINE size_t list_at(struct sparse_type type, int64_t depth) {
    return GGML_PAD(depth / type.unpacker->block_size * input_block_bytes(type.unpacker), sizeof(uint32_t));
}

// How many nibbles hold a weight's code.
INLINE int nibble_count(struct sparse_type type) {
    return type.high.width || type.low.width == 8 ? 2 : 1;
}

// A bit for each of the group's inputs that is not zero.
INLINE uint32_t live_inputs(const uint8_t *inputs, int count) {
    const uint64_t low_bits = 0x7f7f7f7f7f7f7f7f;
    uint32_t live = 0;
    UNROLL for (int at = 0; at < count; at += 8) {
        uint64_t eight;
        memcpy(&eight, inputs + at, sizeof eight);
        uint64_t tops = (((eight & low_bits) + low_bits) | eight) & ~low_bits;
        live |= (uint32_t)(tops * 0x0002040810204081 >> 56) << at;
    }
    return live;
}

// Takes up to four weights out of `live`. A spare place repeats the weight before it, which is cached.
INLINE void fill_quad(struct sparse_type type, const uint8_t *input, unsigned first, uint32_t *live,
                      struct quad *quad) {
    uint64_t inputs = 0;
    uint32_t places = *live;
    UNROLL for (int i = 0; i < 4; i++) {
        unsigned weight = first + __builtin_ctz(places);
        inputs |= (uint64_t)(input[weight] & -(*live != 0)) << 8 * i;
        quad->first_bits[0][i] = (uint16_t)first_bit(type, type.low, weight);
        if (type.high.width) quad->first_bits[1][i] = (uint16_t)first_bit(type, type.high, weight);
        *live &= *live - 1;
        places = *live | (places & -(*live == 0));
    }
    memcpy(quad->inputs, &inputs, sizeof quad->inputs);
    if (code_offset(type.unpacker))
        quad->start = dot_start((const uint8_t *)&inputs, 8, code_offset(type.unpacker));
}

INLINE void list_input(struct sparse_type type, uint8_t *input, int64_t depth) {
    const struct unpacker *unpacker = type.unpacker;
    struct quad *quad = (void *)(input + list_at(type, depth));
    for (int64_t block = 0; block < depth / unpacker->block_size; block++) {
        KEEP_LOOP for (int first = 0; first < unpacker->block_size; first += unpacker->group_size) {
            // Most groups fill one quad or none, which takes no branch that depends on the input.
            uint32_t live = live_inputs(input + first, unpacker->group_size);
            bool is_kept = live != 0;
            live |= !is_kept;
            do {
                fill_quad(type, input, first, &live, quad);
                quad->block = (uint16_t)block;
                quad->group = (uint16_t)(first / unpacker->group_size);
                quad += is_kept;
            } while (live);
        }
        input += input_block_bytes(unpacker);
    }
    for (int i = 0; i < QUADS_AHEAD; i++) quad[i] = (struct quad){.block = NO_BLOCK};
}

// Which of a block's runs has one of a weight's nibbles.
INLINE size_t run_index(struct sparse_type type, const struct quad *quad, int nibble, int weight) {
    return type.high.width ? quad->first_bits[nibble][weight] / 4 : quad->first_bits[0][weight] / 4 + nibble;
}

// What one block of a strip needs beside its codes, unpacked once for all the inputs.
struct fields {
    vec_u scales[16][STRIP_PANELS];
    vec_u min_pairs[8][STRIP_PANELS];
    vec_f factors[STRIP_PANELS], min_factors[STRIP_PANELS];
};

// How far an input has come. It fetches whole runs, a strip's worth with each quad that it multiplies by.
struct cursor {
    const struct quad *first, *end; // the block's
    const struct quad *fetching;
    size_t fetched_bytes; // of its runs
};

struct pass {
    struct fields fields;
    vec_i totals[STRIP_PANELS]; // zero between uses
    struct cursor cursors[PASS_COLUMNS];
};

_Static_assert(sizeof(struct pass) <= PRODUCT_SCRATCH_BYTES, "a pass lives in the scratch");

// An unpacker looks for a field where a panel has it. Scales are before the codes if anything is, and factors
// are after them if anything is.
INLINE void unpack_panel(struct sparse_type type, const uint8_t *restrict before, size_t p,
                         struct fields *restrict fields) {
    const struct unpacker *unpacker = type.unpacker;
    const struct tile tile = {.type = unpacker};
    if (!unpacker->codes) __builtin_unreachable(); // types with code books have no slabs
    const uint8_t *after = before - (size_t)code_bytes(type) * LANES;
    const uint8_t *scales = type.head_bytes ? before : after;
    const uint8_t *factors = type.head_bytes < field_bytes(type) ? after : before;
    UNROLL for (int at = 0; at < field_bytes(type) * LANES; at += CACHE_LINE_BYTES) {
        prefetch(before, at + STREAM_AHEAD_BYTES);
    }
    UNROLL for (int i = 0; i < group_count(unpacker); i++) {
        if (unpacker->scales) fields->scales[i][p] = block_scale(tile, scales, i);
    }
    UNROLL for (int i = 0; i < min_pair_count(unpacker); i++) fields->min_pairs[i][p] =
        block_min_pair(tile, scales, i);
    fields->factors[p] = block_factor(tile, factors, 0);
    if (unpacker->min_factor) fields->min_factors[p] = block_min_factor(tile, factors);
}

INLINE void unpack_fields(struct sparse_type type, const uint8_t *restrict first, size_t stream_bytes,
                          struct fields *restrict fields) {
    KEEP_LOOP for (size_t p = 0; p < STRIP_PANELS; p += STREAMS, first += (size_t)field_bytes(type) * LANES) {
        UNROLL_LONG for (size_t s = 0; s < STREAMS; s++)
            unpack_panel(type, first + s * stream_bytes, p + s, fields);
    }
}

INLINE void add_quad(struct sparse_type type, const uint8_t *block, size_t run_bytes,
                     const struct quad *restrict quad, struct pass *restrict pass) {
    const struct unpacker *unpacker = type.unpacker;
    const int low_width = MIN(type.low.width, 4);
    const int widths[2] = {low_width, type.low.width - low_width + type.high.width};
    const vec_u start = code_offset(unpacker) ? vec_broadcast(&quad->start) : (vec_u){0};
    const vec_u *scales = pass->fields.scales[quad->group];
    vec_i *totals = pass->totals;
    KEEP_LOOP for (int band = 0; band < STRIP_PANELS / BAND_PANELS; band++) {
        vec_u words[2][4];
        UNROLL for (int n = 0; n < nibble_count(type); n++) {
            UNROLL for (int i = 0; i < 4; i++) {
                const uint8_t *run = block + run_index(type, quad, n, i) * run_bytes;
                prefetch(run, STRIP_RUN_BYTES); // the processor may have dropped fetch_more()'s request
                words[n][i] = vec_load_words(run);
                if (widths[n] < 4) words[n][i] >>= quad->first_bits[n][i] % 4;
            }
            zip_four(words[n]);
        }
        UNROLL for (int p = 0; p < BAND_PANELS; p++) {
            vec_u codes = bits(words[0][p / 2], p % 2 * 4, widths[0], 0);
            if (widths[1]) codes |= bits(words[1][p / 2], p % 2 * 4, widths[1], widths[0]);
            if (type.levels) codes = vec_look_up(type.levels, codes);
            if (unpacker->is_signed) {
                vec_u sum =
                    dot_add_signed(start, codes ^ SIGNED_CODE_OFFSET * 0x01010101u, (const void *)quad, 0);
                totals[p] += (vec_i)(unpacker->scales ? sum * scales[p] : sum);
            } else {
                vec_u scale = unpacker->scales ? scales[p] : dot_scale((vec_u){0} + 1, 0);
                totals[p] += dot_finish(dot_add(start, codes, (const void *)quad, 0), scale);
            }
        }
        block += VECTOR_BYTES;
        scales += BAND_PANELS;
        totals += BAND_PANELS;
    }
}

INLINE void fetch_more(struct sparse_type type, const struct product_job *job, struct cursor *cursor) {
    const struct quad *quad = cursor->fetching;
    const size_t run_bytes = job->row_count / 2;
    if (quad->block == NO_BLOCK) return;
    prefetch(quad, INPUT_AHEAD_BYTES); // another core may have written the input
    const uint8_t *block =
        job->weights + quad->block * run_bytes * 2 * code_bytes(type) + cursor->fetched_bytes;
    UNROLL for (size_t at = 0; at < STRIP_RUN_BYTES; at += CACHE_LINE_BYTES) {
        UNROLL for (int i = 0; i < 4 * nibble_count(type); i++)
            prefetch(block, run_index(type, quad, i / 4, i % 4) * run_bytes + at);
    }
    bool is_done = cursor->fetched_bytes + STRIP_RUN_BYTES == run_bytes;
    cursor->fetched_bytes = is_done ? 0 : cursor->fetched_bytes + STRIP_RUN_BYTES;
    cursor->fetching += is_done;
}

INLINE void finish_panel(const struct unpacker *type, const uint8_t *restrict input, int p,
                         struct pass *restrict pass, float *restrict sums) {
    const struct fields *fields = &pass->fields;
    vec_f value = vec_to_float(pass->totals[p]) * fields->factors[p];
    vec_i mins = {0};
    UNROLL for (int i = 0; i < min_pair_count(type); i++) {
        mins = dot_add_pair(mins, fields->min_pairs[i][p], input + input_word_at(type, i));
    }
    if (type->min_factor) value = vec_fma(-vec_to_float(mins), fields->min_factors[p], value);
    vec_store(sums, vec_fma(value, input_scale((struct tile){.type = type}, input, 0), vec_load(sums)));
    pass->totals[p] = (vec_i){0};
}

INLINE void finish_block(const struct unpacker *type, const uint8_t *restrict input,
                         struct pass *restrict pass, float *restrict sums) {
    prefetch(input, 2 * input_block_bytes(type) + input_word_at(type, 0));
    prefetch(input, 2 * input_block_bytes(type) + input_scale_at(type, 0));
    KEEP_LOOP for (int first = 0; first < STRIP_PANELS; first += 4) {
        UNROLL_LONG for (int i = 0; i < 4; i++, sums += LANES)
            finish_panel(type, input, first + i, pass, sums);
    }
}

// The inputs take turns at each strip of the block, which is thus fetched and unpacked once.
INLINE void add_slab_block(struct sparse_type type, const struct product_job *job, size_t index) {
    struct pass *pass = job->scratch;
    const uint8_t *runs = job->weights + index * code_bytes(type) * job->row_count;
    for (struct cursor *cursor = pass->cursors; cursor < pass->cursors + job->column_count; cursor++) {
        for (cursor->first = cursor->end; cursor->end->block == index;) cursor->end++;
    }
    for (int64_t row = 0; row < job->row_count; row += STRIP_ROWS) {
        unpack_fields(type,
                      job->weights + fields_at(type, job->row_count, job->row_stride, index, row / LANES),
                      field_stream_bytes(type, job->row_count, job->row_stride), &pass->fields);
        for (int c = 0; c < job->column_count; c++) {
            struct cursor cursor = pass->cursors[c];
            for (const struct quad *quad = cursor.first; quad < cursor.end; quad++) {
                fetch_more(type, job, &cursor);
                add_quad(type, runs + row / 2, job->row_count / 2, quad, pass);
            }
            pass->cursors[c] = cursor;
            finish_block(type.unpacker,
                         (const uint8_t *)job->inputs[c] + index * input_block_bytes(type.unpacker), pass,
                         job->outputs[c] + job->first_row + row);
        }
    }
}

INLINE void multiply(struct sparse_type type, const struct product_job *whole) {
    struct product_job job = *whole;
    struct pass *pass = job.scratch;
    memset(pass->totals, 0, sizeof pass->totals);
    for (int left = whole->column_count; left > 0; left -= PASS_COLUMNS) {
        job.column_count = MIN(left, PASS_COLUMNS);
        for (int c = 0; c < job.column_count; c++) {
            const struct quad *quads =
                (const void *)((const uint8_t *)job.inputs[c] + list_at(type, job.depth));
            pass->cursors[c] = (struct cursor){.end = quads, .fetching = quads + QUADS_AHEAD - 1};
            memset(job.outputs[c] + job.first_row, 0, job.row_count * sizeof(float));
        }
        for (int64_t index = 0; index < job.depth / type.unpacker->block_size; index++)
            add_slab_block(type, &job, index);
        job.inputs += job.column_count;
        job.outputs += job.column_count;
    }
}

#define DESCRIBE(name, head, ...)                                                                            \
    ((struct sparse_type){.unpacker = &(name), .head_bytes = (head), .low = __VA_ARGS__})

#define DEFINE_KERNELS(type, name, ...)                                                                      \
    static void name##_pack(const uint8_t *panels, int64_t band, struct slab slab) {                         \
        pack_band(DESCRIBE(name, __VA_ARGS__), panels, band, slab);                                          \
    }                                                                                                        \
    static void name##_unpack(struct slab slab, int64_t band, uint8_t *panels) {                             \
        unpack_band(DESCRIBE(name, __VA_ARGS__), slab, band, panels);                                        \
    }                                                                                                        \
    static size_t name##_listed_bytes(int64_t depth) {                                                       \
        return list_at(DESCRIBE(name, __VA_ARGS__), depth) +                                                 \
               (depth / 4 + QUADS_AHEAD) * sizeof(struct quad);                                              \
    }                                                                                                        \
    static void name##_list(void *input, int64_t depth) {                                                    \
        list_input(DESCRIBE(name, __VA_ARGS__), input, depth);                                               \
    }                                                                                                        \
    static void name##_multiply_listed(const struct product_job *job) {                                      \
        multiply(DESCRIBE(name, __VA_ARGS__), job);                                                          \
    }
FOR_EACH_SPARSE_TYPE(DEFINE_KERNELS)

// Long blocks spread the cost of finishing one over more quads, and codes of one nibble take half the work.
#define EVEN_DENSITY(type) ((type) == GGML_TYPE_Q4_K && !HAS_WIDE_DOTS ? 0.15f : 0.04f)

#define LIST_KERNELS(type, name, ...)                                                                        \
    [GGML_TYPE_##type] = {name##_pack, name##_unpack,          name##_listed_bytes,                          \
                          name##_list, name##_multiply_listed, EVEN_DENSITY(GGML_TYPE_##type)},
const struct sparse_kernels OF_THIS_SET(sparse_kernels)[GGML_TYPE_COUNT] = {
    FOR_EACH_SPARSE_TYPE(LIST_KERNELS)};
