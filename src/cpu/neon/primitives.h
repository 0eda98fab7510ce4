// The primitives for AArch64's NEON with its dot-product extension. portable/primitives.h says what each one
// does.
#pragma once

#define INSTRUCTION_SET neon
#define LANES 4
#define REGISTERS 32
#define HAS_DIRECT_BATCHES true
#define HAS_WIDE_DOTS true
#define SIGNED_CODE_OFFSET 0
#define EXPANDED_PANELS 4
#define EXPANDED_COLUMNS 4

#include "cpu/kernels/vector_types.h"

#include <arm_neon.h>

INLINE vec_f vec_fma(vec_f a, vec_f b, vec_f c) {
    return vfmaq_f32(c, a, b);
}

// NEON's own maximum and minimum treat a NaN alike on either side.
INLINE vec_f vec_max(vec_f a, vec_f b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

INLINE vec_f vec_min(vec_f a, vec_f b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

INLINE vec_i vec_round(vec_f values) {
    return vcvtnq_s32_f32(values);
}

INLINE float vec_sum(vec_f values) {
    return vaddvq_f32(values);
}

INLINE void vec_sum_four(const vec_f values[4], float sums[4]) {
    vst1q_f32(sums, vpaddq_f32(vpaddq_f32(values[0], values[1]), vpaddq_f32(values[2], values[3])));
}

INLINE float vec_peak(vec_f values) {
    return vmaxvq_f32(values);
}

INLINE vec_u vec_load_shorts(const void *from) {
    return vmovl_u16(vreinterpret_u16_u8(vld1_u8(from)));
}

INLINE vec_i vec_load_bytes(const void *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)vec_broadcast(from)))));
}

INLINE vec_f vec_load_halves(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE void vec_store_halves(void *to, vec_f values) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(values)));
}

INLINE void vec_store_codes(uint8_t *to, const vec_i values[32 / LANES]) {
    for (int half = 0; half < 2; half++, values += 4, to += 16) {
        uint16x8_t low = vuzp1q_u16((uint16x8_t)values[0], (uint16x8_t)values[1]);
        uint16x8_t high = vuzp1q_u16((uint16x8_t)values[2], (uint16x8_t)values[3]);
        vst1q_u8(to, vuzp1q_u8((uint8x16_t)low, (uint8x16_t)high));
    }
}

INLINE void vec_gather_words(const uint8_t *const rows[LANES], size_t offset, vec_u words[4]) {
    vec_u a = vec_load_words(rows[0] + offset), b = vec_load_words(rows[1] + offset);
    vec_u c = vec_load_words(rows[2] + offset), d = vec_load_words(rows[3] + offset);
    vec_u ac_low = vzip1q_u32(a, c), ac_high = vzip2q_u32(a, c);
    vec_u bd_low = vzip1q_u32(b, d), bd_high = vzip2q_u32(b, d);
    words[0] = vzip1q_u32(ac_low, bd_low);
    words[1] = vzip2q_u32(ac_low, bd_low);
    words[2] = vzip1q_u32(ac_high, bd_high);
    words[3] = vzip2q_u32(ac_high, bd_high);
}

INLINE vec_u vec_gather(const uint32_t *table, const uint32_t indices[LANES]) {
    return (vec_u){table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

INLINE vec_u vec_look_up(const int8_t table[16], vec_u indices) {
    return (vec_u)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}

// An index past the table gives zero.
INLINE vec_u vec_byte_pair(vec_u bytes, int index) {
    const vec_u lane_starts = (vec_u){0, 4, 8, 12} * 0x01010101u;
    return (vec_u)vqtbl1q_u8((uint8x16_t)bytes,
                             (uint8x16_t)(lane_starts + (0x80018000u + 0x00020002u * index)));
}

// The first values of all four pairs, then the second ones.
INLINE vec_u dot_pair(vec_u bytes, int index) {
    const uint16x8_t places = {0, 4, 8, 12, 1, 5, 9, 13};
    return (vec_u)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)(places + (uint16_t)(0x8000 + 2 * index)));
}

INLINE vec_i dot_add_pair(vec_i total, vec_u pair, const void *values) {
    int16x4_t both = vget_low_s16((int16x8_t)vec_broadcast(values));
    total = vmlal_lane_s16(total, vget_low_s16((int16x8_t)pair), both, 0);
    return vmlal_high_lane_s16(total, (int16x8_t)pair, both, 1);
}

// One load serves four quads. The lane must be a literal.
INLINE vec_u dot_add(vec_u partial, vec_u codes, const uint8_t *inputs, int quad) {
    int8x16_t sixteen = (int8x16_t)vec_load_words(inputs + (size_t)quad / 4 * 16);
    switch (quad % 4) {
    case 0:
        return (vec_u)vdotq_laneq_s32((vec_i)partial, (int8x16_t)codes, sixteen, 0);
    case 1:
        return (vec_u)vdotq_laneq_s32((vec_i)partial, (int8x16_t)codes, sixteen, 1);
    case 2:
        return (vec_u)vdotq_laneq_s32((vec_i)partial, (int8x16_t)codes, sixteen, 2);
    default:
        return (vec_u)vdotq_laneq_s32((vec_i)partial, (int8x16_t)codes, sixteen, 3);
    }
}

INLINE vec_u vec_pin(vec_u value) {
    __asm__ volatile("" : "+w"(value));
    return value;
}

#include "cpu/kernels/wide_dots.h"
