#include "wire/shadows.h"

#define MIN_PACKED_BYTES 128

// A larger write would push the inputs of every token out.
#define MAX_SHADOWED_BYTES (SHADOW_COUNT / 2 * CHUNK_BYTES)

bool shadows_suit(enum ggml_type type, size_t size) {
    return !ggml_is_quantized(type) && size >= MIN_PACKED_BYTES && size % PACKING_WORD_BYTES == 0;
}

uint64_t shadows_pack(struct shadows *shadows, struct location at, const uint8_t *bytes, size_t size,
                      size_t total_size, struct writer *packed) {
    packed->size = 0;
    if (total_size > MAX_SHADOWED_BYTES) {
        pack(bytes, size, NULL, 0, packed);
        return 0;
    }
    struct shadow *chosen = shadows->entries;
    for (struct shadow *entry = shadows->entries; entry < shadows->entries + SHADOW_COUNT; entry++) {
        bool same_place = entry->at.buffer == at.buffer && entry->at.offset == at.offset;
        if (same_place || entry->last_used < chosen->last_used) chosen = entry;
        if (same_place) break;
    }
    // A shadow of another place is as valid a base as any: the other end holds the same bytes under that
    // number.
    pack(bytes, size, chosen->bytes.data, chosen->bytes.size, packed);
    chosen->at = at;
    chosen->last_used = ++shadows->uses;
    chosen->bytes.size = 0;
    write_bytes(&chosen->bytes, bytes, size);
    return 1 + (uint64_t)(chosen - shadows->entries);
}

status shadows_unpack(struct shadows *shadows, uint64_t number, const struct message *packed, uint64_t size,
                      const uint8_t **bytes, struct error *error) {
    if (size > CHUNK_BYTES || number > SHADOW_COUNT) {
        return FAIL(error, STATUS_INVALID, "a packed write is too large, or names no shadow");
    }
    struct writer *shadow = number ? &shadows->entries[number - 1].bytes : &shadows->unshadowed;
    size_t shadow_size = number ? shadow->size : 0;
    shadow->size = 0;
    *bytes = write_span(shadow, size);
    return unpack(packed->payload, packed->payload_size, shadow->data, size, shadow_size, error);
}

void shadows_clear(struct shadows *shadows) {
    writer_free(&shadows->unshadowed);
    for (size_t i = 0; i < SHADOW_COUNT; i++) writer_free(&shadows->entries[i].bytes);
    *shadows = (struct shadows){0};
}
