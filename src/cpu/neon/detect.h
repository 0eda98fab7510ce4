#pragma once

#include <stdbool.h>

// Whether this AArch64 processor has the dot-product extension.
bool runs_neon(void);
