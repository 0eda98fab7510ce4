// The llama.cpp and ggml that Caravan was built for: the package, or one of the user's own, which may have
// been rebuilt since.
#pragma once

#include "base/status.h"

// One line, for users.
const char *ggml_build_name(void);

// Loads the backends that ggml does not have linked in.
void ggml_build_load_backends(void);

// The folder that llama.cpp's programs need on the loader's path; empty if they need none.
const char *ggml_build_library_folder(void);

// Refuses any other ggml, with the command that fixes it. The backends must have been loaded.
MUST_CHECK status ggml_build_check(struct error *error);
