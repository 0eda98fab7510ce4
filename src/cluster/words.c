#include "cluster/words.h"

#include "base/alloc.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

void words_add(struct words *words, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *word = alloc_zeroed(size, 1);
    va_start(arguments, format);
    vsnprintf(word, size, format, arguments);
    va_end(arguments);
    words->items = (char **)alloc_resized((void *)words->items, (words->count + 2) * sizeof *words->items);
    words->items[words->count++] = word;
    words->items[words->count] = NULL;
}

void words_add_all(struct words *words, const char *const *items) {
    for (; *items; items++) words_add(words, "%s", *items);
}

void words_replace(struct words *words, size_t index, const char *text) {
    size_t size = strlen(text) + 1;
    words->items[index] = memcpy(alloc_resized(words->items[index], size), text, size);
}

void words_free(struct words *words) {
    for (size_t i = 0; i < words->count; i++) free(words->items[i]);
    free((void *)words->items);
    *words = (struct words){0};
}

static void print_quoted(const char *word, FILE *stream) {
    const char *end = word;
    while (isalnum((unsigned char)*end) || (*end && strchr("_-+=.,:/@", *end))) end++;
    if (*word && !*end) {
        fputs(word, stream);
        return;
    }
    fputc('\'', stream);
    for (; *word; word++) *word == '\'' ? fputs("'\\''", stream) : fputc(*word, stream);
    fputc('\'', stream);
}

void words_print(const struct words *words, FILE *stream) {
    for (size_t i = 0; i < words->count; i++) {
        if (i) fputc(' ', stream);
        print_quoted(words->items[i], stream);
    }
}
