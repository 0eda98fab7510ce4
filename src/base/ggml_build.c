#include "base/ggml_build.h"

#include "base/ggml_abi.h"

#include <dlfcn.h>
#include <llama_cpp_facts.h>
#include <string.h>

#define TEXT_OF(macro) QUOTED(macro)
#define QUOTED(value) #value

const char *ggml_build_name(void) {
    return "llama.cpp " BUILT_FOR_LLAMA_CPP ", ggml " BUILT_FOR_GGML_VERSION
           ", backend API " TEXT_OF(GGML_ABI_VERSION);
}

// By itself ggml looks beside the program, and the user's backends are beside llama.cpp's programs.
void ggml_build_load_backends(void) {
    ggml_backend_load_all_from_path(*OWN_BACKENDS_FOLDER ? OWN_BACKENDS_FOLDER : NULL);
}

const char *ggml_build_library_folder(void) {
    return OWN_LIBRARY_FOLDER;
}

// Between two releases of ggml, any commit may change what an op means.
static status check_identity(struct error *error) {
    if (strcmp(ggml_version(), BUILT_FOR_GGML_VERSION) != 0) {
        return FAIL(error, STATUS_UNSUPPORTED, "it is ggml %s, not " BUILT_FOR_GGML_VERSION, ggml_version());
    }
    if (!*OWN_GGML_COMMIT || strcmp(ggml_commit(), OWN_GGML_COMMIT) == 0) return STATUS_OK;
    return FAIL(error, STATUS_UNSUPPORTED, "it is from commit %s, not %s", ggml_commit(), OWN_GGML_COMMIT);
}

static const char *remedy(const char *library) {
    if (*OWN_LLAMA_CPP && strstr(library, OWN_LLAMA_CPP "/") == library) {
        return "run `make LLAMA_CPP='" OWN_LLAMA_CPP
               "'` in Caravan's source folder, and `make install` if it was installed";
    }
    return "name programs without their folder, and keep that library off the loader's path, to use "
           "Caravan's llama.cpp; or build Caravan for this one with `make LLAMA_CPP=DIR`";
}

status ggml_build_check(struct error *error) {
    if (check_identity(error) == STATUS_OK && ggml_abi_check(error) == STATUS_OK) return STATUS_OK;
    Dl_info library = {.dli_fname = "the loaded ggml"};
    dladdr((const void *)ggml_version, &library);
    return FAIL(error, STATUS_UNSUPPORTED, "%s is not what Caravan was built for: %s; %s", library.dli_fname,
                error->text, remedy(library.dli_fname));
}
