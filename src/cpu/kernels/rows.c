// Kernels that map one row of floats to another.
#include "cpu/kernels/vector.h"

#include <math.h>

#define LOAD(row) vec_load_some((row) + at, some)
#define STORE(row, values) vec_store_some((row) + at, values, some)

INLINE vec_i lane_indices(void) {
    vec_i indices;
    for (int lane = 0; lane < LANES; lane++) indices[lane] = lane;
    return indices;
}

// The first `some` lanes, and `filler` in the others.
INLINE vec_f keep_some(vec_f values, int64_t some, float filler) {
    if (some >= LANES) return values;
    return vec_select(lane_indices() < (int32_t)some, values, vec_splat(filler));
}

// Within a few ulps from -87 to 88; zero below that, and saturated above.
INLINE vec_f vec_exp(vec_f x) {
    vec_f clamped = vec_min(vec_splat(88.0f), x);
    vec_f shifted = vec_fma(clamped, vec_splat(1.44269504f), vec_splat(0x1.8p23f + 127.0f));
    vec_f exponent = shifted - (0x1.8p23f + 127.0f);
    vec_f rest = vec_fma(exponent, vec_splat(-0x1.62e4p-1f), clamped);
    rest = vec_fma(exponent, vec_splat(-0x1.7f7d1cp-20f), rest);
    // The Taylor series in pairs of terms, for a short chain of dependent steps.
    vec_f square = rest * rest;
    vec_f high =
        vec_fma(square, vec_splat(1.0f / 720), vec_fma(rest, vec_splat(1.0f / 120), vec_splat(1.0f / 24)));
    vec_f middle = vec_fma(square, high, vec_fma(rest, vec_splat(1.0f / 6), vec_splat(0.5f)));
    vec_f series = vec_fma(square, middle, rest + 1.0f);
    return vec_select(x < -87.0f, (vec_f){0}, series * (vec_f)((vec_u)shifted << 23));
}

// value * sigmoid(x)
INLINE vec_f times_sigmoid(vec_f value, vec_f x) {
    return value / (1.0f + vec_exp(-x));
}

// Near zero the quotient cancels, so a series takes over.
INLINE vec_f vec_tanh(vec_f x) {
    vec_f square = x * x;
    vec_f series = vec_fma(square, vec_splat(-17.0f / 315), vec_splat(2.0f / 15));
    series = vec_fma(vec_fma(series, square, vec_splat(-1.0f / 3)) * square, x, x);
    return vec_select(square < 0.04f, series, times_sigmoid(vec_splat(2.0f), x + x) - 1.0f);
}

// log(1 + exp(x)) = max(x, 0) + 2 artanh(e / (2 + e)), where e = exp(-|x|)
INLINE vec_f vec_softplus(vec_f x) {
    vec_f small = vec_exp(-vec_abs(x)), ratio = small / (2.0f + small), series = {0};
    UNROLL for (int power = 13; power > 0; power -= 2) {
        series = vec_fma(series, ratio * ratio, vec_splat(2.0f / (float)power));
    }
    return vec_fma(series, ratio, vec_max((vec_f){0}, x));
}

INLINE vec_f combined(enum arithmetic kind, vec_f a, vec_f b) {
    switch (kind) {
    case ARITHMETIC_ADD:
        return a + b;
    case ARITHMETIC_SUBTRACT:
        return a - b;
    case ARITHMETIC_MULTIPLY:
        return a * b;
    default:
        return a / b;
    }
}

INLINE void combine_as(enum arithmetic kind, float *out, const float *a, const float *b, bool b_is_scalar,
                       int64_t count) {
    vec_f scalar = vec_splat(*b);
    FOR_EACH_VECTOR(count, STORE(out, combined(kind, LOAD(a), b_is_scalar ? scalar : LOAD(b))));
}

static void combine(enum arithmetic kind, float *out, const float *a, const float *b, bool b_is_scalar,
                    int64_t count) {
    UNROLL for (enum arithmetic each = ARITHMETIC_ADD; each <= ARITHMETIC_DIVIDE; each++) {
        if (kind == each) combine_as(each, out, a, b, b_is_scalar, count);
    }
}

static void scale(float *out, const float *in, float factor, float bias, int64_t count) {
    FOR_EACH_VECTOR(count, STORE(out, vec_fma(LOAD(in), vec_splat(factor), vec_splat(bias))));
}

static void add_scaled(float *out, const float *in, float factor, int64_t count) {
    FOR_EACH_VECTOR(count, STORE(out, vec_fma(LOAD(in), vec_splat(factor), LOAD(out))));
}

// The sum of the distances from `center`, or of their squares. Four sums hide the latency of an addition.
INLINE float moment(const float *in, float center, bool squared, int64_t count) {
    vec_f sums[4] = {{0}, {0}, {0}, {0}};
    int64_t left = count;
    for (; left >= (int64_t)4 * LANES; left -= (int64_t)4 * LANES) {
        UNROLL for (int i = 0; i < 4; i++, in += LANES) {
            vec_f distance = vec_load(in) - center;
            sums[i] = squared ? vec_fma(distance, distance, sums[i]) : sums[i] + distance;
        }
    }
    FOR_EACH_VECTOR(left, {
        vec_f distance = keep_some(LOAD(in) - center, some, 0.0f);
        sums[0] += squared ? distance * distance : distance;
    });
    return vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static float sum(const float *in, bool squared, int64_t count) {
    return squared ? moment(in, 0.0f, true, count) : moment(in, 0.0f, false, count);
}

// A value's place is the count of those before it, which takes no branch. The keys order as the floats do,
// and NaNs have an order too, so the result is always a permutation.
static void sort(int32_t *indices, const float *in, bool descends, int64_t count) {
    int32_t keys[SORT_MAX_VALUES + LANES];
    FOR_EACH_VECTOR(count, {
        vec_i bits = (vec_i)(LOAD(in) + 0.0f), ordered = bits ^ (bits >> 31 & INT32_MAX);
        vec_store_words(keys + at, (vec_u)(descends ? ~ordered : ordered));
    });
    for (int32_t first = 0; first < count; first += LANES) {
        vec_i own = (vec_i)vec_load_words(keys + first), places = first + (vec_i){0};
        int32_t other = 0;
        for (; other < first; other++) places += keys[other] > own;
        for (; other < MIN(first + LANES, count); other++) {
            places -= (keys[other] < own) | ((keys[other] == own) & (other - first < lane_indices()));
        }
        for (; other < count; other++) places -= keys[other] < own;
        for (int lane = 0; lane < MIN(LANES, count - first); lane++) indices[places[lane]] = first + lane;
    }
}

static void normalize(float *out, const float *in, const float *weights, bool centered, float epsilon,
                      int64_t count) {
    float mean = centered ? sum(in, false, count) / (float)count : 0.0f;
    float factor = 1.0f / sqrtf(moment(in, mean, true, count) / (float)count + epsilon);
    FOR_EACH_VECTOR(count, {
        vec_f normal = (LOAD(in) - mean) * factor;
        STORE(out, weights ? normal * LOAD(weights) : normal);
    });
}

INLINE vec_f activated(struct activation activation, vec_f x, vec_f gate) {
    switch (activation.kind) {
    case ACTIVATION_RELU:
        return vec_max(x, (vec_f){0}) * gate;
    case ACTIVATION_SIGMOID:
        return times_sigmoid(gate, x);
    case ACTIVATION_TANH:
        return vec_tanh(x) * gate;
    case ACTIVATION_SILU:
        return times_sigmoid(x, x) * gate;
    case ACTIVATION_GELU:
        return times_sigmoid(x, 1.59576912f * x * vec_fma(x * x, vec_splat(0.044715f), vec_splat(1.0f))) *
               gate;
    case ACTIVATION_GELU_QUICK:
        return times_sigmoid(x, 1.702f * x) * gate;
    case ACTIVATION_SOFTPLUS:
        return vec_softplus(x) * gate;
    case ACTIVATION_SQUARE:
        return x * x * gate;
    case ACTIVATION_CLAMP:
        return vec_max(vec_min(x, vec_splat(activation.limit)), vec_splat(activation.alpha)) * gate;
    default: {
        vec_f limit = vec_splat(activation.limit), clamped = vec_min(limit, x);
        return times_sigmoid(clamped, activation.alpha * clamped) *
               (vec_max(-limit, vec_min(limit, gate)) + 1.0f);
    }
    }
}

static void activate(struct activation wanted, float *out, const float *in, const float *gates,
                     int64_t count) {
    UNROLL for (unsigned kind = 0; kind <= ACTIVATION_CLAMPED_SILU; kind++) {
        if (kind != wanted.kind) continue;
        struct activation activation = {kind, wanted.alpha, wanted.limit};
        FOR_EACH_VECTOR(count,
                        STORE(out, activated(activation, LOAD(in), gates ? LOAD(gates) : vec_splat(1.0f))));
    }
}

static void rotate_neighbours(float *out, const float *in, const float *cosines, const float *sines,
                              int64_t count) {
    typedef uint64_t vec_two __attribute__((vector_size(VECTOR_BYTES)));
    FOR_EACH_VECTOR(count, {
        vec_f values = LOAD(in), partners = (vec_f)((vec_two)values << 32 | (vec_two)values >> 32);
        STORE(out, vec_fma(values, LOAD(cosines), partners * LOAD(sines)));
    });
}

static void rotate_halves(float *out, const float *in, const float *cosines, const float *sines,
                          int64_t count) {
    int64_t half = count / 2;
    FOR_EACH_VECTOR(half, {
        vec_f low = LOAD(in), high = LOAD(in + half);
        STORE(out, vec_fma(low, LOAD(cosines), high * LOAD(sines)));
        STORE(out + half, vec_fma(high, LOAD(cosines + half), low * LOAD(sines + half)));
    });
}

INLINE vec_f biased(struct score_bias bias, vec_f values, int64_t at, int64_t some) {
    values *= bias.scale;
    if (bias.soft_cap != 0.0f) values = vec_tanh(values * (1.0f / bias.soft_cap)) * bias.soft_cap;
    if (!bias.mask) return values;
    vec_f mask = bias.mask_is_half ? vec_load_some_halves((const uint16_t *)bias.mask + at, some)
                                   : LOAD((const float *)bias.mask);
    // A masked key may hold anything, a NaN included.
    return vec_select(mask == -INFINITY, mask, vec_fma(mask, vec_splat(bias.slope), values));
}

static float score(float *out, const float *in, const struct score_bias *shared_bias, int64_t count) {
    struct score_bias bias = *shared_bias;
    vec_f peaks = vec_splat(-INFINITY);
    FOR_EACH_VECTOR(count, {
        vec_f scores = biased(bias, LOAD(in), at, some);
        peaks = vec_max(keep_some(scores, some, -INFINITY), peaks);
        STORE(out, scores);
    });
    return vec_peak(peaks);
}

static float exponentiate(float *scores, float peak, int64_t count) {
    vec_f sums = {0};
    FOR_EACH_VECTOR(count, {
        vec_f weights = vec_exp(LOAD(scores) - peak);
        sums += keep_some(weights, some, 0.0f);
        STORE(scores, weights);
    });
    return vec_sum(sums);
}

const struct row_kernels OF_THIS_SET(row_kernels) = {
    .combine = combine,
    .scale = scale,
    .add_scaled = add_scaled,
    .sum = sum,
    .sort = sort,
    .normalize = normalize,
    .activate = activate,
    .rotate_neighbours = rotate_neighbours,
    .rotate_halves = rotate_halves,
    .score = score,
    .exponentiate = exponentiate,
};
