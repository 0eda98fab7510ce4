// The one result type. A function that can fail returns a status and explains it in the caller's error.
#pragma once

typedef enum {
    STATUS_OK,
    STATUS_INVALID,
    STATUS_TOO_LARGE,
    STATUS_NO_MEMORY,
    STATUS_UNSUPPORTED,
    STATUS_CLOSED,
    STATUS_TIMEOUT,
    STATUS_DENIED,
    STATUS_SYSTEM,
} status;

// One line for a user: the thing, the cause and, where there is one, the fix.
struct error {
    char text[512];
};

#define MUST_CHECK __attribute__((warn_unused_result))
#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// The arguments may include the error's own text, to add context to it.
void error_format(struct error *error, const char *format, ...) PRINTF_LIKE(2);

#define FAIL(error, code, ...) (error_format(error, __VA_ARGS__), code)

#define TRY(call)                                                                                            \
    do {                                                                                                     \
        status tried_ = (call);                                                                              \
        if (tried_ != STATUS_OK) return tried_;                                                              \
    } while (0)
