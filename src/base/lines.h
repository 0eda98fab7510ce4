// Small files of one value a line, as people save them: blank lines, # comments, stray spaces, any line ends
// and a byte-order mark are passed over.
#pragma once

#include "base/status.h"

#include <stddef.h>
#include <stdio.h>

#define MAX_LINES_BYTES 16384

struct lines {
    char text[MAX_LINES_BYTES + 1];
    char *rest;
    size_t number; // of the line last returned
};

// Reads to the end, or one line from a terminal. `source` names the stream in errors.
MUST_CHECK status lines_read(struct lines *lines, FILE *stream, const char *source, struct error *error);

// The next line that holds a value; NULL at the end.
char *lines_next(struct lines *lines);
