// Values as users type them.
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A whole decimal number in [low, high]. `what` names it in the error.
MUST_CHECK status parse_number(const char *what, const char *text, uint64_t low, uint64_t high,
                               uint64_t *number, struct error *error);

// A size from 1 MiB to 1024 TiB with its unit, as in 8G, 7.5GB or "512 MiB". All units are powers of 1024.
MUST_CHECK status parse_size(const char *what, const char *text, uint64_t *bytes, struct error *error);

// Cuts white space from both ends, in place.
char *text_trim(char *text);

// Replaces control characters with '?', in place.
char *text_printable(char *text);

// The next item of a comma-separated list, trimmed and cut out in place; empty items are passed over.
// NULL at the end.
char *list_next(char **list);

// The index among `choices` of an environment variable's value; 0 if it is unset or empty.
MUST_CHECK status parse_environment_choice(const char *variable, const char *const *choices, size_t count,
                                           size_t *choice, struct error *error);
