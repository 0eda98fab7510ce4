// Every kernel of every instruction set against the portable one, on seeded ragged sizes, and the portable
// products against plain arithmetic. With --time, it prints each kernel's speed on data in the cache.
#include "base/alloc.h"
#include "base/clock.h"
#include "cpu/kernels.h"
#include "samples.h"

#include <math.h>
#include <string.h>

#define FLOAT_ROUNDING 2e-5
#define BYTE_ROUNDING 6e-2

// An emulated set is checked in fewer rounds.
static const struct kernels *emulated, *reference;

// One call of one kernel. The same seed gives the same data to every instruction set.
struct trial {
    const struct kernels *kernels;
    uint64_t seed;
    enum ggml_type type;
    int variant;
    int64_t length, rows;
    int columns;
    int repeats;

    float *result;
    int64_t result_count;
    float *exact; // by plain arithmetic, for products
    int64_t elapsed_ns;
};

#define TIMED(trial, ...)                                                                                    \
    do {                                                                                                     \
        int64_t start_ns = clock_now_ns();                                                                   \
        for (int repeat = 0; repeat < (trial)->repeats; repeat++) __VA_ARGS__;                               \
        (trial)->elapsed_ns = clock_now_ns() - start_ns;                                                     \
    } while (0)

struct operands {
    uint8_t *weights;
    float *inputs[PRODUCT_MAX_COLUMNS];
    float *outputs[PRODUCT_MAX_COLUMNS];
    struct product_job job;
};

// `sums_rows` is for accumulate(), whose inputs run along the rows and whose outputs along the depth.
static void operands_open(struct operands *operands, struct trial *trial, bool sums_rows) {
    static _Alignas(64) uint8_t scratch[PRODUCT_SCRATCH_BYTES];
    int64_t depth = trial->length, output_count = sums_rows ? depth : trial->rows;
    operands->weights = new_values(&trial->seed, trial->type, depth * trial->rows);
    trial->result_count = output_count * trial->columns;
    trial->result = new_values(&trial->seed, GGML_TYPE_F32, trial->result_count);
    trial->exact = alloc_zeroed(trial->result_count, sizeof(float));
    if (sums_rows) memcpy(trial->exact, trial->result, trial->result_count * sizeof(float));
    for (int c = 0; c < trial->columns; c++) {
        operands->inputs[c] = new_values(&trial->seed, GGML_TYPE_F32, sums_rows ? trial->rows : depth);
        operands->outputs[c] = trial->result + c * output_count;
    }
    operands->job = (struct product_job){.weights = operands->weights,
                                         .row_stride = ggml_row_size(trial->type, depth),
                                         .row_count = trial->rows,
                                         .depth = depth,
                                         .column_count = trial->columns,
                                         .inputs = (const void *const *)operands->inputs,
                                         .outputs = operands->outputs,
                                         .parts = ALL_PARTS,
                                         .scratch = scratch};
    if (trial->repeats > 1 || trial->kernels != reference) return;
    float *values = alloc_zeroed(depth * trial->rows, sizeof *values);
    read_values(trial->type, operands->weights, values, depth * trial->rows);
    for (int64_t r = 0; r < trial->rows; r++) {
        const float *row = values + r * depth;
        for (int c = 0; c < trial->columns; c++) {
            float *exact = trial->exact + c * output_count;
            const float *input = operands->inputs[c];
            for (int64_t k = 0; k < depth; k++) exact[sums_rows ? k : r] += row[k] * input[sums_rows ? r : k];
        }
    }
    free(values);
}

static void operands_close(struct operands *operands) {
    for (int c = 0; c < operands->job.column_count; c++) free(operands->inputs[c]);
    free(operands->weights);
}

static uint8_t *make_panels(const struct trial *trial, const uint8_t *rows, size_t row_bytes) {
    int lanes = trial->kernels->lanes;
    uint8_t *panels = alloc_zeroed(GGML_PAD(trial->rows, lanes), row_bytes),
            *row = alloc_zeroed(1, row_bytes);
    for (int64_t first = 0; first < trial->rows; first += lanes) {
        int count = (int)MIN(lanes, trial->rows - first);
        uint8_t *panel = panels + first * row_bytes;
        trial->kernels->quant[trial->type].interleave(rows + first * row_bytes, row_bytes, count, row_bytes,
                                                      panel);
        for (int lane = 0; lane < count; lane++) {
            trial->kernels->quant[trial->type].extract(panel, row_bytes, lane, 1, row);
            CHECK_THAT(memcmp(row, rows + (first + lane) * row_bytes, row_bytes) == 0,
                       "%s loses bits of %s in a panel", trial->kernels->name, ggml_type_name(trial->type));
        }
    }
    free(row);
    return panels;
}

// The last column alone, and cut into parts, goes through other tiles than it did among the rest.
static void check_alone(const struct trial *trial, struct product_job job) {
    const float *together = trial->result + (trial->columns - 1) * trial->rows;
    float *alone = alloc_zeroed(trial->rows, sizeof *alone);
    job.inputs += trial->columns - 1;
    job.outputs = &alone;
    job.column_count = 1;
    for (job.parts = (struct parts){0, 1, 3}; job.parts.first < 3; job.parts.first = job.parts.end++) {
        trial->kernels->quant[trial->type].multiply(&job);
    }
    CHECK_THAT(relative_error(alone, together, trial->rows) == 0,
               "%s: %s gives other results for 1 input than for %d", trial->kernels->name,
               ggml_type_name(trial->type), trial->columns);
    free(alone);
}

static void try_quant_product(struct trial *trial) {
    const struct quant_kernels *kernels = &trial->kernels->quant[trial->type];
    struct operands operands;
    operands_open(&operands, trial, false);
    uint8_t *panels = make_panels(trial, operands.weights, operands.job.row_stride);
    for (int c = 0; c < trial->columns; c++) {
        void *input = alloc_zeroed(1, kernels->input_bytes(trial->length));
        kernels->quantize(operands.inputs[c], input, trial->length);
        free(operands.inputs[c]);
        operands.inputs[c] = input;
    }
    operands.job.weights = panels;
    TIMED(trial, kernels->multiply(&operands.job));
    check_alone(trial, operands.job);
    free(panels);
    operands_close(&operands);
}

static void try_float_product(struct trial *trial) {
    struct operands operands;
    operands_open(&operands, trial, false);
    TIMED(trial, trial->kernels->floats[trial->type].multiply(&operands.job));
    operands_close(&operands);
}

static void try_accumulate(struct trial *trial) {
    struct operands operands;
    operands_open(&operands, trial, true);
    TIMED(trial, trial->kernels->floats[trial->type].accumulate(&operands.job));
    operands_close(&operands);
}

static void try_conversions(struct trial *trial) {
    const struct float_kernels *kernels = &trial->kernels->floats[trial->type];
    int64_t count = trial->result_count = trial->length;
    void *row = new_values(&trial->seed, trial->type, count);
    trial->result = new_values(&trial->seed, GGML_TYPE_F32, count);
    trial->exact = alloc_zeroed(count, sizeof(float));
    TIMED(trial, {
        if (kernels->from_float) kernels->from_float(trial->result, row, count);
        kernels->to_float(row, trial->result, count);
    });
    read_values(trial->type, row, trial->exact, count);
    free(row);
}

static const char *const row_kernel_names[] = {
    "add",      "subtract", "multiply", "divide",  "relu",       "sigmoid",    "tanh",
    "silu",     "gelu",     "quick",    "clamped", "add_scalar", "scale",      "axpy",
    "rms_norm", "norm",     "rope",     "neox",    "score",      "score_half", "exponentiate",
};

static float call_row_kernel(const struct row_kernels *kernels, int variant, float *out, float *const in[3],
                             const void *halves, int64_t count) {
    struct score_bias bias = {.scale = 9.0f, .slope = 0.5f, .mask = in[1]};
    if (variant < 4) kernels->combine(variant, out, in[0], in[1], false, count);
    if (variant >= 4 && variant < 11) {
        kernels->activate((struct activation){variant - 4, 1.702f, 0.5f}, out, in[0], in[1], count);
    }
    if (variant == 11) kernels->combine(ARITHMETIC_ADD, out, in[0], in[1], true, count);
    if (variant == 12) kernels->scale(out, in[0], 1.5f, 0.25f, count);
    if (variant == 13) kernels->add_scaled(out, in[0], 1.5f, count);
    if (variant == 14) kernels->normalize(out, in[0], in[1], false, 1e-3f, count);
    if (variant == 15) kernels->normalize(out, in[0], NULL, true, 1e-3f, count);
    if (variant == 16) kernels->rotate_neighbours(out, in[0], in[1], in[2], count / 2 * 2);
    if (variant == 17) kernels->rotate_halves(out, in[0], in[1], in[2], count / 2 * 2);
    if (variant == 19) bias = (struct score_bias){9.0f, 3.0f, 0.5f, halves, true};
    if (variant == 18 || variant == 19) return kernels->score(out, in[0], &bias, count);
    return variant == 20 ? kernels->exponentiate(out, 1.0f, count) / (float)count : 0.0f;
}

// What a kernel returns goes before its row, where it cannot hide an overrun.
static void try_row_kernel(struct trial *trial) {
    float *in[3];
    for (int i = 0; i < 3; i++) in[i] = new_values(&trial->seed, GGML_TYPE_F32, trial->length);
    void *halves = new_values(&trial->seed, GGML_TYPE_F16, trial->length);
    trial->result_count = 1 + trial->length;
    float *out = trial->result = new_values(&trial->seed, GGML_TYPE_F32, trial->result_count);
    TIMED(trial,
          *out = call_row_kernel(trial->kernels->rows, trial->variant, out + 1, in, halves, trial->length));
    for (int i = 0; i < 3; i++) free(in[i]);
    free(halves);
}

// Variant 0 is the convolution, of `columns` steps. The others update a state, 2 by the delta rule.
static void try_recurrent(struct trial *trial) {
    int64_t rows = trial->rows, width = trial->length, steps = trial->columns,
            taps = 1 + (width - 1) % CONVOLUTION_MAX_TAPS;
    int64_t counts[2][5] = {{rows * (steps + taps - 1), rows * taps, 1, 1, 1},
                            {rows * width, width, width, width, rows}};
    float *in[5];
    for (int i = 0; i < 5; i++)
        in[i] = new_values(&trial->seed, GGML_TYPE_F32, counts[trial->variant > 0][i]);
    trial->result_count = rows * (trial->variant ? width + 1 : steps);
    float *out = trial->result = alloc_zeroed(trial->result_count, sizeof(float));
    const struct recurrent_kernels *kernels = trial->kernels->recurrent;
    if (trial->variant) {
        float scale = 1.0f / sqrtf((float)width);
        struct state_step step = {in[0], out + rows, rows, width, in[1], in[2],
                                  in[3], in[4],      out,  scale, scale, trial->variant == 2};
        TIMED(trial, kernels->update(&step));
    } else {
        struct convolution job = {(uint8_t *)in[0],
                                  (uint8_t *)in[1],
                                  (steps + taps - 1) * sizeof(float),
                                  taps * sizeof(float),
                                  out,
                                  rows,
                                  rows,
                                  steps,
                                  taps};
        TIMED(trial, kernels->convolve(&job));
    }
    for (int i = 0; i < 5; i++) free(in[i]);
}

struct subject {
    const char *name;
    void (*try)(struct trial *trial);
    enum ggml_type type;
    int variant;
    bool is_product;
};

static void trial_free(struct trial *trial) {
    free(trial->result);
    free(trial->exact);
}

// Between them, these rounds reach every tile of every set.
static bool is_varied_round(int round) {
    return round < 4 || round == 6 || round == 12 || round == 17 || round == 23 || round == 35;
}

static bool is_checked(const struct kernels *kernels) {
    return !emulated || kernels == emulated;
}

static void check_subject(const struct subject *subject) {
    int64_t unit = ggml_blck_size(subject->type);
    uint64_t seed = (uint64_t)subject->type << 8 | subject->variant;
    for (int round = 0; round < 36; round++) {
        if (emulated && !is_varied_round(round)) continue;
        struct trial plan = {.type = subject->type, .variant = subject->variant, .repeats = 1};
        plan.seed = random_next(&seed);
        plan.length = unit * random_between(&seed, 1, (round % 3 ? 100 : 2100) / unit + 1);
        if (round % 9 == 3) plan.length += 2048; // several pieces, under every instruction set
        plan.rows = random_between(&seed, 1, round % 3 ? 150 : 40);
        plan.columns = round < 26 ? round + 1 : round % 2 + 1;
        if (round == 35)
            plan = (struct trial){.seed = plan.seed,
                                  .type = plan.type,
                                  .variant = plan.variant,
                                  .length = 1024 + unit,
                                  .rows = 17,
                                  .columns = 170,
                                  .repeats = 1};
        struct trial expected = plan;
        expected.kernels = reference;
        subject->try(&expected);
        double error =
            expected.exact ? relative_error(expected.result, expected.exact, expected.result_count) : 0;
        CHECK_THAT(error <= (subject->try == try_quant_product ? BYTE_ROUNDING : FLOAT_ROUNDING),
                   "%s %s of %s, round %d: off by %g", reference->name, subject->name,
                   ggml_type_name(plan.type), round, error);
        for (int set = 1; (plan.kernels = kernels_available(set)); set++) {
            if (!is_checked(plan.kernels)) continue;
            struct trial trial = plan;
            subject->try(&trial);
            error = relative_error(trial.result, expected.result, trial.result_count);
            CHECK_THAT(error <= FLOAT_ROUNDING, "%s %s of %s, round %d: off by %g", plan.kernels->name,
                       subject->name, ggml_type_name(plan.type), round, error);
            trial_free(&trial);
        }
        trial_free(&expected);
    }
}

static void time_subject(const struct subject *subject) {
    static const int column_counts[] = {1, 4, 96};
    for (size_t i = 0; i < (subject->is_product ? COUNT_OF(column_counts) : 1); i++) {
        struct trial plan = {.type = subject->type, .variant = subject->variant, .length = 2048};
        plan.rows = subject->is_product ? 64 : 1;
        if (subject->try == try_recurrent) {
            plan.rows = 32;
            plan.length = subject->variant ? 128 : CONVOLUTION_MAX_TAPS;
        }
        plan.columns = column_counts[i];
        plan.repeats = subject->is_product ? 400 / plan.columns : 2000;
        printf("%-13s %-7s %3d", subject->name, ggml_type_name(plan.type), plan.columns);
        for (int set = 0; (plan.kernels = kernels_available(set)); set++) {
            struct trial trial = plan;
            subject->try(&trial);
            double values = (double)(plan.length * plan.rows * plan.columns * plan.repeats);
            printf("  %s %6.1f", plan.kernels->name, values / (double)trial.elapsed_ns);
            trial_free(&trial);
        }
        printf("  G/s\n");
    }
}

// Every half, and the floats on and around the ties between neighbours.
static void check_halves(const struct float_kernels *kernels) {
    for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
        ggml_fp16_t half = (ggml_fp16_t)bits, rounded[4], wanted[4];
        float value, expected = ggml_fp16_to_fp32(half);
        kernels->to_float(&half, &value, 1);
        CHECK_THAT(value == expected || (isnan(value) && isnan(expected)), "half %#x became %g", bits, value);
        float tie = (value + ggml_fp16_to_fp32(half + 1)) / 2;
        if ((bits & 0x7fff) == 0x7bff) tie = copysignf(65520.0f, value);
        float values[4] = {value, tie, nextafterf(tie, 0), nextafterf(tie, 2 * tie)};
        kernels->from_float(values, rounded, 4);
        for (int i = 0; i < 4; i++) wanted[i] = ggml_fp32_to_fp16(values[i]);
        if (emulated) reference->floats[GGML_TYPE_F16].from_float(values, wanted, 4);
        for (int i = 0; i < 4; i++) {
            CHECK_THAT(isnan(values[i]) ? isnan(ggml_fp16_to_fp32(rounded[i])) : rounded[i] == wanted[i],
                       "%a became half %#x", values[i], rounded[i]);
        }
    }
}

// Equal codes against inputs that all round to the largest code drive the narrow sums to their limits. A
// block of equal bytes stands for each code in turn; zeros and NaNs among the inputs must stay what they are.
static void check_extremes(const struct kernels *kernels, enum ggml_type type) {
    enum { DEPTH = 256 };
    static const float levels[] = {1.0f, -1.0f, 0.0f, NAN};
    static float all_weights[256][DEPTH];
    _Alignas(64) static uint8_t rows[256 * 2 * DEPTH], input[2 * DEPTH], panel[64 * DEPTH];
    float values[DEPTH], result, *output = &result;
    const void *inputs = input;
    size_t row_bytes = ggml_row_size(type, DEPTH);
    for (int byte = 0; byte < 256; byte++) memset(rows + byte * row_bytes, byte, row_bytes);
    read_values(type, rows, (float *)all_weights, 256 * DEPTH);
    for (int byte = 0; byte < 256; byte++) {
        const uint8_t *row = rows + byte * row_bytes;
        const float *weights = all_weights[byte];
        double sum = 0, magnitude = 0;
        for (int i = 0; i < DEPTH; i++) {
            sum += weights[i];
            magnitude += fabsf(weights[i]);
        }
        if (!(magnitude < 1e30 && magnitude > 1e-30)) continue;
        kernels->quant[type].interleave(row, row_bytes, 1, row_bytes, panel);
        for (size_t level = 0; level < COUNT_OF(levels); level++) {
            for (int i = 0; i < DEPTH; i++)
                values[i] = isnan(levels[level]) && i != byte ? 1.0f : levels[level];
            kernels->quant[type].quantize(values, input, DEPTH);
            kernels->quant[type].multiply(&(struct product_job){panel, row_bytes, 1, DEPTH, 1, &inputs,
                                                                &output, 0, ALL_PARTS, 0, NULL});
            double expected = sum * levels[level];
            CHECK_THAT(isnan(expected) ? isnan(result) : fabs(result - expected) <= 1e-4 * magnitude,
                       "%s: %s of bytes %#x gives %g, not %g", kernels->name, ggml_type_name(type), byte,
                       result, expected);
        }
    }
}

static void for_each_subject(void (*visit)(const struct subject *subject)) {
    const struct kernels *portable = kernels_available(0);
    for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++) {
        if (portable->quant[type].multiply)
            visit(&(struct subject){"int_product", try_quant_product, type, 0, true});
        if (!portable->floats[type].multiply) continue;
        visit(&(struct subject){"float_product", try_float_product, type, 0, true});
        visit(&(struct subject){"accumulate", try_accumulate, type, 0, true});
        visit(&(struct subject){"convert", try_conversions, type, 0, false});
    }
    for (int variant = 0; variant < (int)COUNT_OF(row_kernel_names); variant++) {
        visit(&(struct subject){row_kernel_names[variant], try_row_kernel, GGML_TYPE_F32, variant, false});
    }
    static const char *const recurrent_names[] = {"convolve", "scan", "delta"};
    for (int variant = 0; variant < (int)COUNT_OF(recurrent_names); variant++) {
        visit(&(struct subject){recurrent_names[variant], try_recurrent, GGML_TYPE_F32, variant, false});
    }
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "--time") == 0) {
        for_each_subject(time_subject);
        return 0;
    }
    int first = first_set_to_check(argc, argv);
    if (argc > 1) emulated = kernels_available(first);
    reference = kernels_available(MAX(first - 1, 0));
    for_each_subject(check_subject);
    const struct kernels *kernels;
    for (int set = 0; (kernels = kernels_available(set)); set++) {
        if (!is_checked(kernels)) continue;
        check_halves(&kernels->floats[GGML_TYPE_F16]);
        for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++) {
            if (kernels->quant[type].multiply) check_extremes(kernels, type);
        }
        printf("checked %s\n", kernels->name);
    }
    return 0;
}
