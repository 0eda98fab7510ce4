// Packs an input tensor as runs of 4-byte words: repeats of one word, words unchanged since an earlier write
// that both ends remember (its shadow), and literals. An attention mask packs to a few bytes a row.
#pragma once

#include "base/bytes.h"
#include "base/status.h"

#define PACKING_WORD_BYTES 4

// Shadows per device, each of at most CHUNK_BYTES. Number 0 is none.
#define SHADOW_COUNT 16

// `size` is a multiple of the word; `shadow` may be of any such size.
void pack(const uint8_t *data, size_t size, const uint8_t *shadow, size_t shadow_size, struct writer *writer);

// Unpacks over the shadow: the first `shadow_size` bytes of `data` hold it on entry.
MUST_CHECK status unpack(const uint8_t *packed, size_t packed_size, uint8_t *data, size_t size,
                         size_t shadow_size, struct error *error);
