#include "base/parse.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

status parse_number(const char *what, const char *text, uint64_t low, uint64_t high, uint64_t *number,
                    struct error *error) {
    char *end = NULL;
    errno = 0;
    *number = strtoull(text, &end, 10);
    if (isdigit((unsigned char)*text) && !*end && !errno && *number >= low && *number <= high)
        return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "%s must be a whole number from %" PRIu64 " to %" PRIu64 ", not '%s'",
                what, low, high, text);
}

status parse_size(const char *what, const char *text, uint64_t *bytes, struct error *error) {
    static const char units[] = "KMGT";
    char copy[64];
    bool is_whole = snprintf(copy, sizeof copy, "%s", text) < (int)sizeof copy;
    char *number = text_trim(copy);
    char *end = NULL;
    double value = strtod(number, &end);
    bool is_decimal = end > number && end == number + strspn(number, "0123456789.");
    end = text_trim(end);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (!is_whole || !is_decimal || !unit ||
        (end[1] && strcasecmp(end + 1, "B") != 0 && strcasecmp(end + 1, "iB") != 0))
        return FAIL(error, STATUS_INVALID, "%s must be a size with its unit, as in 8G or 512M, not '%s'",
                    what, text);
    value *= (double)((uint64_t)1 << 10 * (unit - units + 1));
    if (value < 0x1p20 || value > 0x1p50)
        return FAIL(error, STATUS_INVALID, "%s must be from 1M to 1024T, not '%s'", what, text);
    *bytes = (uint64_t)value;
    return STATUS_OK;
}

char *text_trim(char *text) {
    while (isspace((unsigned char)*text)) text++;
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1])) length--;
    text[length] = '\0';
    return text;
}

char *text_printable(char *text) {
    for (char *at = text; *at; at++) {
        if (iscntrl((unsigned char)*at)) *at = '?';
    }
    return text;
}

char *list_next(char **list) {
    for (char *item = strsep(list, ","); item; item = strsep(list, ",")) {
        item = text_trim(item);
        if (*item) return item;
    }
    return NULL;
}

status parse_environment_choice(const char *variable, const char *const *choices, size_t count,
                                size_t *choice, struct error *error) {
    const char *value = getenv(variable);
    *choice = 0;
    if (!value || !*value) return STATUS_OK;
    for (; *choice < count; ++*choice) {
        if (strcasecmp(value, choices[*choice]) == 0) return STATUS_OK;
    }
    error_format(error, "%s is '%s'; it must be one of: %s", variable, value, choices[0]);
    for (size_t i = 1; i < count; i++) error_format(error, "%s, %s", error->text, choices[i]);
    return STATUS_INVALID;
}
