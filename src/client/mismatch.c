#include "client/mismatch.h"

#include "base/log.h"
#include "client/failure.h"

static bool lacks_a_type(const struct vocabulary *vocabulary, const struct ggml_tensor *node) {
    bool lacks = vocabulary_type(vocabulary, node->type) == WORD_UNKNOWN;
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        lacks = lacks || (node->src[i] && vocabulary_type(vocabulary, node->src[i]->type) == WORD_UNKNOWN);
    }
    return lacks;
}

static const char *remedy(const struct vocabulary *vocabulary) {
    if (vocabulary->version_order < 0) return "update llama.cpp on that worker";
    if (vocabulary->version_order > 0) return "update llama.cpp on this machine";
    return "use the same llama.cpp on both";
}

void mismatch_report(const struct remote *remote, const struct ggml_tensor *node, const char *cause) {
    static bool reported[MAX_DEVICES][GGML_OP_COUNT];
    const struct vocabulary *vocabulary = &remote->description.vocabulary;
    struct error error;
    error_format(&error, "it has ggml %s and this machine has %s; %s, and run `make LLAMA_CPP=DIR` there",
                 remote->description.ggml_version, ggml_version(), remedy(vocabulary));
    if (lacks_a_type(vocabulary, node)) {
        error_format(&error, "%s: %s", cause, error.text);
        failure_raise(remote, error.text);
        failure_end_program();
    }
    if (reported[remote->first_rank][node->op]) return;
    reported[remote->first_rank][node->op] = true;
    log_line("worker %s cannot run %s as this llama.cpp means it, so this machine does, slowly: %s",
             remote->name.text, ggml_op_desc(node), error.text);
}
