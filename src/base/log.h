// Diagnostics on stderr, one whole line per call, from any thread. Control characters become '?'.
#pragma once

#include "base/status.h"

#include <stdbool.h>

void log_line(const char *format, ...) PRINTF_LIKE(1);

// True when GGML_RPC_DEBUG is set to anything but "" or "0".
bool log_debug_enabled(void);

#define LOG_DEBUG(...) (log_debug_enabled() ? log_line(__VA_ARGS__) : (void)0)
