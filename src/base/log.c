#include "base/log.h"

#include "base/parse.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void log_line(const char *format, ...) {
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    // Not through stdio: llama.cpp's handler for Ctrl-C waits for a thread that would need the lock on
    // stderr.
    dprintf(STDERR_FILENO, "caravan: %s\n", text_printable(line));
}

bool log_debug_enabled(void) {
    static atomic_int enabled = -1;
    if (enabled < 0) {
        const char *value = getenv("GGML_RPC_DEBUG");
        enabled = value && *value && strcmp(value, "0") != 0;
    }
    return enabled;
}
