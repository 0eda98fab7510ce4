// A program's arguments, built up one by one.
#pragma once

#include "base/status.h"

#include <stddef.h>
#include <stdio.h>

// It starts zeroed, and owns their texts.
struct words {
    size_t count;
    char **items; // ends with NULL
};

void words_add(struct words *words, const char *format, ...) PRINTF_LIKE(2);
void words_add_all(struct words *words, const char *const *items);
void words_replace(struct words *words, size_t index, const char *text);
void words_free(struct words *words);

// As a shell would read them back.
void words_print(const struct words *words, FILE *stream);
