// Preloaded, it makes ggml pass for another: that of OTHER_GGML_VERSION, which lacks the op or the type named
// in OTHER_GGML_LACKS.
#include <dlfcn.h>
#include <ggml.h>
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

static const char *unless_lacking(const char *name) {
    const char *lacking = getenv("OTHER_GGML_LACKS");
    return lacking && strcmp(name, lacking) == 0 ? "something else" : name;
}

EXPORTED const char *ggml_version(void) {
    const char *version = getenv("OTHER_GGML_VERSION");
    return version ? version : ((typeof(ggml_version) *)dlsym(RTLD_NEXT, "ggml_version"))();
}

EXPORTED const char *ggml_op_name(enum ggml_op op) {
    return unless_lacking(((typeof(ggml_op_name) *)dlsym(RTLD_NEXT, "ggml_op_name"))(op));
}

EXPORTED const char *ggml_type_name(enum ggml_type type) {
    return unless_lacking(((typeof(ggml_type_name) *)dlsym(RTLD_NEXT, "ggml_type_name"))(type));
}
