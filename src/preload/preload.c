// `caravan run` preloads this into the program and its children. Most llama.cpp programs that have backends
// linked in never look at GGML_BACKEND_PATH unless -dev is given, and would quietly run on this machine
// alone. It depends on libc only, so it costs a shell or a script nothing.
#include "base/spellings.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Noreturn void refuse(const char *cause) {
    fprintf(stderr, "caravan: %s cannot use workers: %s\n", program_invocation_short_name, cause);
    _Exit(1);
}

__attribute__((constructor)) static void load_plugin(void) {
    const char *plugin = getenv("GGML_BACKEND_PATH");
    if (!plugin || strcmp(program_invocation_short_name, "caravan") == 0) return;
    void (*load_backends)(void) = (void (*)(void))dlsym(RTLD_DEFAULT, "ggml_backend_load_all");
    if (!load_backends) {
        if (strncmp(program_invocation_short_name, "llama-", strlen("llama-")) != 0) return;
        refuse(
            "it is not linked to a shared ggml; build it again with `cmake -B build -DBUILD_SHARED_LIBS=ON "
            "&& cmake --build build`, or leave its folder out, to run the llama.cpp that Caravan was built "
            "for");
    }
    // This also runs the constructors of ggml's own libraries, should the loader have put ours first.
    // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): ggml is about to load the same path
    if (!dlopen(plugin, RTLD_NOW | RTLD_LOCAL)) {
        char cause[1024];
        snprintf(cause, sizeof cause, "%s; build Caravan for this llama.cpp with `make LLAMA_CPP=DIR`",
                 dlerror());
        refuse(cause);
    }
    load_backends();
}
