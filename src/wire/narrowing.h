// The forms in which floats travel between workers (CARAVAN_WIRE_TYPE). Narrow forms work on blocks with a
// scale each, so that one large activation neither overflows nor coarsens the rest.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum wire_type { WIRE_EXACT, WIRE_F16, WIRE_Q8, WIRE_TYPE_COUNT };

extern const char *const wire_type_names[WIRE_TYPE_COUNT];

// Sizes are of the original bytes, and multiples of 4 unless the type is exact. Nothing needs alignment.
size_t narrowed_size(enum wire_type type, size_t size);
void narrow(enum wire_type type, const void *original, size_t size, uint8_t *narrowed);
void widen(enum wire_type type, const uint8_t *narrowed, size_t size, void *original);
