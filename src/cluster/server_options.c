#include "cluster/server_options.h"

#include "base/alloc.h"
#include "base/parse.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define AUTOMATIC_SLOTS 4 // which then share one cache

const char *const split_names[] = {"any", "none", "layer", "tensor"};

enum meaning {
    CONTEXT,
    SLOTS,
    BATCH,
    MICRO_BATCH,
    SPLIT,
    OFFLOADED_LAYERS,
    DRAFT,
    PROJECTOR,
    SIZING,
    FETCHING,
    // The rest need no value here.
    SIZING_SWITCH,
    FETCHING_SWITCH,
    UNIFIED,
    PLACES,
    NAMES_MODEL,
    NAMES_WORKERS,
};

// llama.cpp's programs read the variables of relayed options for themselves.
static const struct {
    enum meaning meaning;
    const char *spellings; // with a space on either side of each
    const char *variable;
} known[] = {
    {CONTEXT, " -c --ctx-size ", "LLAMA_ARG_CTX_SIZE"},
    {SLOTS, " -np --parallel ", "LLAMA_ARG_N_PARALLEL"},
    {BATCH, " -b --batch-size ", "LLAMA_ARG_BATCH"},
    {MICRO_BATCH, " -ub --ubatch-size ", "LLAMA_ARG_UBATCH"},
    {SPLIT, " -sm --split-mode ", "LLAMA_ARG_SPLIT_MODE"},
    {OFFLOADED_LAYERS, " -ngl --gpu-layers --n-gpu-layers ", "LLAMA_ARG_N_GPU_LAYERS"},
    {DRAFT, " -md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf ",
     "LLAMA_ARG_SPEC_DRAFT_MODEL"},
    {PROJECTOR, " -mm --mmproj ", "LLAMA_ARG_MMPROJ"},
    {SIZING, " -ctk --cache-type-k -ctv --cache-type-v -fa --flash-attn --override-kv ", NULL},
    {FETCHING, " -hff --hf-file -hft --hf-token ", NULL},
    {SIZING_SWITCH, " --swa-full ", NULL},
    {FETCHING_SWITCH, " --offline ", NULL},
    {UNIFIED, " -kvu --kv-unified ", "LLAMA_ARG_KV_UNIFIED"},
    {PLACES, " -dev --device ", "LLAMA_ARG_DEVICE"},
    {PLACES, " -ts --tensor-split ", "LLAMA_ARG_TENSOR_SPLIT"},
    {PLACES, " -mg --main-gpu ", "LLAMA_ARG_MAIN_GPU"},
    {PLACES, " -ot --override-tensor ", "LLAMA_ARG_OVERRIDE_TENSOR"},
    {PLACES, " -cmoe --cpu-moe ", "LLAMA_ARG_CPU_MOE"},
    {PLACES, " -ncmoe --n-cpu-moe ", "LLAMA_ARG_N_CPU_MOE"},
    {PLACES, " -nkvo --no-kv-offload -fitt --fit-target -devd --device-draft --spec-draft-device ", NULL},
    {NAMES_MODEL, " -m --model -mu --model-url -hf -hfr --hf-repo -dr --docker-repo ", NULL},
    {NAMES_WORKERS, " -rpc --rpc ", NULL},
};

static status relay(struct relayed *relayed, const char *name, const char *value, struct error *error) {
    if (relayed->count + 2 > MAX_RELAYED_ARGUMENTS) {
        return FAIL(error, STATUS_INVALID, "%s is given too many times", name);
    }
    relayed->arguments[relayed->count++] = name;
    if (value) relayed->arguments[relayed->count++] = value;
    return STATUS_OK;
}

static status read_split(const char *name, const char *value, enum split *split, struct error *error) {
    for (*split = SPLIT_NONE; *split <= SPLIT_TENSOR; ++*split) {
        if (strcmp(value, split_names[*split]) == 0) return STATUS_OK;
    }
    return FAIL(error, STATUS_INVALID, "%s must be none, layer or tensor, not '%s'", name, value);
}

// For the options that leave the choice to llama.cpp when they are negative.
static status read_count(const char *name, const char *value, uint64_t automatic, uint64_t *count,
                         struct error *error) {
    *count = automatic;
    if (*value == '-' || strcmp(value, "auto") == 0 || strcmp(value, "all") == 0) return STATUS_OK;
    return parse_number(name, value, 0, INT32_MAX, count, error);
}

static status apply(struct server_options *options, enum meaning meaning, const char *name, const char *value,
                    struct error *error) {
    switch (meaning) {
    case CONTEXT:
        options->has_context = true;
        return parse_number(name, value, 0, INT32_MAX, &options->context, error);
    case SLOTS:
        return read_count(name, value, 0, &options->slots, error);
    case BATCH:
        return parse_number(name, value, 1, INT32_MAX, &options->batch, error);
    case MICRO_BATCH:
        return parse_number(name, value, 1, INT32_MAX, &options->micro_batch, error);
    case SPLIT:
        return read_split(name, value, &options->split, error);
    case OFFLOADED_LAYERS:
        return read_count(name, value, INT32_MAX, &options->offloaded_layers, error);
    case DRAFT:
        options->draft = value;
        break;
    case PROJECTOR:
        options->projector = value;
        break;
    case SIZING:
    case SIZING_SWITCH:
        return relay(&options->sizing, name, value, error);
    case FETCHING:
    case FETCHING_SWITCH:
        return relay(&options->fetching, name, value, error);
    case UNIFIED:
        options->is_cache_unified = true;
        break;
    case PLACES:
        return FAIL(error, STATUS_INVALID,
                    "%s places the model, which is the plan's job; leave it out, or place the model yourself "
                    "with `caravan run -- llama-server`",
                    name);
    case NAMES_MODEL:
        return FAIL(error, STATUS_INVALID, "%s names a second model; give the model before `--` alone", name);
    case NAMES_WORKERS:
        return FAIL(error, STATUS_INVALID, "%s is Caravan's; put it before `--`", name);
    }
    return STATUS_OK;
}

// COUNT_OF(known) if it is not there. llama.cpp takes '_' for '-' in long options.
static size_t find_option(const char *argument) {
    char word[64];
    snprintf(word, sizeof word, " %s ", argument);
    for (char *at = strchr(word, '_'); at; at = strchr(at, '_')) *at = '-';
    size_t index = strchr(argument, ' ') ? COUNT_OF(known) : 0;
    while (index < COUNT_OF(known) && !strstr(known[index].spellings, word)) index++;
    return index;
}

status server_options_read(const char *const *arguments, struct server_options *options,
                           struct error *error) {
    *options = (struct server_options){
        .arguments = arguments, .batch = 2048, .micro_batch = 512, .offloaded_layers = INT32_MAX};
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        const char *value = known[i].variable ? getenv(known[i].variable) : NULL;
        if (value) TRY(apply(options, known[i].meaning, known[i].variable, value, error));
    }
    for (const char *const *at = arguments; *at; at++) {
        const char *name = *at;
        size_t index = find_option(name);
        if (index == COUNT_OF(known)) continue;
        bool takes_value = known[index].meaning < SIZING_SWITCH;
        if (takes_value && !*++at) return FAIL(error, STATUS_INVALID, "%s needs a value", name);
        TRY(apply(options, known[index].meaning, name, takes_value ? *at : NULL, error));
    }
    if (!options->slots) {
        options->slots = AUTOMATIC_SLOTS;
        options->is_cache_unified = true;
    }
    options->micro_batch = MIN(options->micro_batch, options->batch);
    return STATUS_OK;
}
