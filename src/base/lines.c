#include "base/lines.h"

#include "base/parse.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

status lines_read(struct lines *lines, FILE *stream, const char *source, struct error *error) {
    // A person at a terminal ends with Enter, not with the end of the file.
    size_t size = 0;
    if (!isatty(fileno(stream))) {
        size = fread(lines->text, 1, sizeof lines->text, stream);
    } else if (fgets(lines->text, sizeof lines->text, stream)) {
        size = strlen(lines->text);
    }
    if (ferror(stream)) return FAIL(error, STATUS_SYSTEM, "cannot read %s: %s", source, strerror(errno));
    if (size > MAX_LINES_BYTES) {
        return FAIL(error, STATUS_INVALID, "%s is longer than %d bytes", source, MAX_LINES_BYTES);
    }
    lines->text[size] = '\0';
    lines->rest = lines->text;
    lines->number = 0;
    if (strlen(lines->text) == size) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "%s is not UTF-8 text; save it as UTF-8", source);
}

// Byte-order marks, and the no-break and zero-width spaces that come along from web pages and chats.
static void blank_out_invisibles(char *line) {
    static const char *const invisibles[] = {"\xEF\xBB\xBF", "\xC2\xA0", "\xE2\x80\x8B", NULL};
    for (const char *const *invisible = invisibles; *invisible; invisible++) {
        for (char *at = strstr(line, *invisible); at; at = strstr(at, *invisible)) {
            memset(at, ' ', strlen(*invisible));
        }
    }
}

char *lines_next(struct lines *lines) {
    while (*lines->rest) {
        char *line = lines->rest;
        char *end = line + strcspn(line, "\r\n");
        lines->rest = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0');
        lines->number++;
        *end = '\0';
        line[strcspn(line, "#")] = '\0';
        blank_out_invisibles(line);
        line = text_trim(line);
        if (*line) return line;
    }
    return NULL;
}
