// The hash that addresses weights.
#pragma once

#include "wire/piece.h"

struct digest_text {
    char text[2 * DIGEST_BYTES + 1];
};

struct digest digest_of(const void *bytes, size_t size);
bool digest_matches(const struct digest *digest, const void *bytes, size_t size);

// Lower-case hexadecimal.
struct digest_text digest_format(const struct digest *digest);
bool digest_parse(const char *text, struct digest *digest);
