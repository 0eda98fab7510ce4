// The rest of the dot-product primitives, for an instruction set whose dot_add() sums in whole lanes.
#pragma once

INLINE uint32_t dot_start(const uint8_t *inputs, int count, int offset) {
    int16_t sum = 0;
    for (int i = 0; i < count; i++) sum = (int16_t)(sum + (int8_t)inputs[i]);
    return (uint32_t)(-offset * sum);
}

INLINE vec_u dot_scale(vec_u bytes, int index) {
    return (vec_u)vec_signed_byte(bytes, index);
}

INLINE vec_i dot_finish(vec_u partial, vec_u scale) {
    return (vec_i)(partial * scale);
}

INLINE vec_u dot_add_signed(vec_u partial, vec_u codes, const uint8_t *inputs, int quad) {
    return dot_add(partial, codes, inputs, quad);
}
