// Run while configuring: prints the commit of a ggml that Caravan can use, and fails with the cause
// otherwise.
#include "base/ggml_abi.h"
#include "base/ggml_build.h"

#include <stdlib.h>

int main(void) {
    ggml_build_load_backends();
    struct error error;
    bool usable = ggml_abi_check(&error) == STATUS_OK;
    fprintf(usable ? stdout : stderr, "%s\n", usable ? ggml_commit() : error.text);
    fflush(stdout);
    _Exit(!usable); // some GPU drivers crash or linger while they unload
}
