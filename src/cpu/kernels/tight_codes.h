// Codes of 3 or 5 bits, which ggml splits between an array of low bits and one of top bits, recoded to be
// read in fewer steps. As many words as a code has bits hold eight quads. Each byte starts with the whole
// codes that fit it, and the bits left over at the tops, strung together, are the remaining quads.
#pragma once

#include "cpu/kernels/unpacker.h"

struct split_codes {
    int offset; // of the top bits, which the low bits follow
    int count;
    int width;
    int low_run; // as plane_place() takes it
    struct place (*top)(int quad);
};

// Bits [to, to + width) of a quad's codes lie at `bit` in a word. The width is 0 if none lie there.
struct share {
    int bit, width, to;
};

INLINE struct share tight_share(int width, int quad, int word) {
    const int whole = 8 / width, spare = 8 % width;
    if (quad < whole * width)
        return (struct share){quad % whole * width, quad / whole == word ? width : 0, 0};
    int start = (quad - whole * width) * width;
    int first = MAX(start, word * spare), end = MIN(start + width, (word + 1) * spare);
    return (struct share){8 - spare + first - word * spare, MAX(end - first, 0), first - start};
}

INLINE vec_u tight_codes(const uint8_t *block, struct split_codes split, unsigned quad) {
    vec_u codes = {0};
    UNROLL for (int word = 0; word < split.width; word++) {
        struct share share = tight_share(split.width, (int)(quad % 8), word);
        if (share.width == 0) continue;
        codes |= bits(word_at(block, split.offset, (int)(quad / 8) * split.width + word), share.bit,
                      share.width, share.to);
    }
    return codes;
}

#define MAX_TIGHT_WORDS 40

// The place of a quad's low bits, counted like that of its top bits.
INLINE struct place low_place(struct split_codes split, int quad) {
    struct place place = plane_place(split.low_run, split.width - 1, quad);
    return (struct place){split.count / 32 + place.word, place.bit};
}

INLINE void tighten_codes(uint8_t *block, struct split_codes split) {
    vec_u words[MAX_TIGHT_WORDS];
    KEEP_LOOP for (int run = 0; run < split.count / 32; run++) {
        vec_u *to = words + run * split.width;
        UNROLL for (int word = 0; word < split.width; word++) to[word] = (vec_u){0};
        UNROLL for (int quad = 0; quad < 8; quad++) {
            struct place low = low_place(split, 8 * run + quad), top = split.top(8 * run + quad);
            vec_u codes = bits(word_at(block, split.offset, low.word) >> low.bit, 0, split.width - 1, 0) |
                          bits(word_at(block, split.offset, top.word) >> top.bit, 0, 1, split.width - 1);
            UNROLL for (int word = 0; word < split.width; word++) {
                struct share share = tight_share(split.width, quad, word);
                if (share.width > 0) to[word] |= bits(codes, share.to, share.width, share.bit);
            }
        }
    }
    memcpy(block + (size_t)split.offset * LANES, words, split.count / 32 * split.width * VECTOR_BYTES);
}

INLINE void split_codes_again(uint8_t *block, struct split_codes split) {
    const size_t size = split.count / 32 * split.width * VECTOR_BYTES;
    vec_u words[MAX_TIGHT_WORDS];
    memset(words, 0, size);
    KEEP_LOOP for (int run = 0; run < split.count / 32; run++) {
        UNROLL for (int quad = 0; quad < 8; quad++) {
            vec_u codes = tight_codes(block + run * split.width * VECTOR_BYTES, split, quad);
            struct place low = low_place(split, 8 * run + quad), top = split.top(8 * run + quad);
            words[low.word] |= bits(codes, 0, split.width - 1, 0) << low.bit;
            words[top.word] |= bits(codes, split.width - 1, 1, 0) << top.bit;
        }
    }
    memcpy(block + (size_t)split.offset * LANES, words, size);
}
