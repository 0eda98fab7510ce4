#include "client/shadows.h"

uint64_t shadows_pack(struct shadows *shadows, struct location at, const uint8_t *bytes, size_t size,
                      struct writer *packed) {
    struct shadow *chosen = shadows->entries;
    for (struct shadow *entry = shadows->entries; entry < shadows->entries + SHADOW_COUNT; entry++) {
        bool same_place = entry->at.buffer == at.buffer && entry->at.offset == at.offset;
        if (same_place || entry->last_used < chosen->last_used) chosen = entry;
        if (same_place) break;
    }
    // A shadow of another place is as valid a base as any: the worker holds the same bytes under that number.
    pack(bytes, size, chosen->bytes.data, chosen->bytes.size, packed);
    chosen->at = at;
    chosen->last_used = ++shadows->uses;
    chosen->bytes.size = 0;
    write_bytes(&chosen->bytes, bytes, size);
    return 1 + (uint64_t)(chosen - shadows->entries);
}

void shadows_clear(struct shadows *shadows) {
    for (size_t i = 0; i < SHADOW_COUNT; i++) writer_free(&shadows->entries[i].bytes);
    *shadows = (struct shadows){0};
}
