#include "cluster/model_shape.h"

#include "base/alloc.h"
#include "base/parse.h"

#include <errno.h>
#include <gguf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define SPLIT_SUFFIX "-%05u-of-%05u.gguf"
#define SPLIT_SUFFIX_LENGTH strlen("-00001-of-00002.gguf")

struct tally {
    struct model_shape *shape;
    unsigned file_count;
    unsigned computed_layers; // those that predict further tokens are not loaded
    uint64_t experts_used;
    struct work layers[MAX_MODEL_LAYERS];
    struct work attention;
    struct work output;
    struct work embedding;
    size_t sample_matrices;
    double sample_multiply_adds[GGML_TYPE_COUNT];
};

// 0 if it is missing. Of a list with a value for each layer, the largest.
static uint64_t number_at(const struct gguf_context *file, const char *prefix, const char *name) {
    char key[128];
    snprintf(key, sizeof key, "%s.%s", prefix, name);
    int64_t id = gguf_find_key(file, key);
    if (id < 0) return 0;
    bool is_list = gguf_get_kv_type(file, id) == GGUF_TYPE_ARRAY;
    enum gguf_type type = is_list ? gguf_get_arr_type(file, id) : gguf_get_kv_type(file, id);
    if (type == GGUF_TYPE_UINT16 && !is_list) return gguf_get_val_u16(file, id);
    if (type != GGUF_TYPE_UINT32 && type != GGUF_TYPE_INT32) return 0;
    const uint32_t *values = is_list ? gguf_get_arr_data(file, id) : gguf_get_val_data(file, id);
    uint32_t largest = 0;
    for (size_t i = 0; i < (is_list ? gguf_get_arr_n(file, id) : 1); i++) largest = MAX(largest, values[i]);
    return largest;
}

static status read_metadata(struct tally *tally, const struct gguf_context *file, struct error *error) {
    struct model_shape *shape = tally->shape;
    char *architecture = shape->architecture;
    int64_t id = gguf_find_key(file, "general.architecture");
    if (id >= 0 && gguf_get_kv_type(file, id) == GGUF_TYPE_STRING) {
        snprintf(architecture, sizeof shape->architecture, "%s", gguf_get_val_str(file, id));
        text_printable(architecture);
    }
    uint64_t layer_count = number_at(file, architecture, "block_count");
    shape->width = number_at(file, architecture, "embedding_length");
    if (!layer_count || layer_count > MAX_MODEL_LAYERS || !shape->width) {
        return FAIL(error, STATUS_UNSUPPORTED, "%s is not a language model of 1 to %d layers", shape->path,
                    MAX_MODEL_LAYERS);
    }
    shape->layer_count = (unsigned)layer_count;
    shape->trained_context = number_at(file, architecture, "context_length");
    uint64_t predicting = number_at(file, architecture, "nextn_predict_layers");
    tally->computed_layers = (unsigned)(layer_count - MIN(predicting, layer_count - 1));
    tally->experts_used = number_at(file, architecture, "expert_used_count");
    int64_t heads = (int64_t)number_at(file, architecture, "attention.head_count");
    int64_t kv_heads = (int64_t)number_at(file, architecture, "attention.head_count_kv");
    int64_t head_width = (int64_t)number_at(file, architecture, "attention.key_length");
    if (!kv_heads) kv_heads = heads;
    if (heads && !head_width) head_width = (int64_t)shape->width / heads;
    if (heads && heads <= 1024 && heads % kv_heads == 0 && head_width && head_width <= 1024) {
        shape->sample = (struct layer_sample){.heads = heads, .kv_heads = kv_heads, .head_width = head_width};
    }
    return STATUS_OK;
}

static void work_add(struct work *total, struct work term) {
    total->stored_bytes += term.stored_bytes;
    total->read_bytes += term.read_bytes;
    total->multiply_adds += term.multiply_adds;
}

// llama.cpp cuts attention between groups of heads that share a key, and any row between blocks.
static void note_grains(struct model_shape *shape, const struct ggml_tensor *tensor) {
    const struct layer_sample *sample = &shape->sample;
    int64_t block = ggml_blck_size(tensor->type);
    if (strstr(tensor->name, ".ffn_down.") || strstr(tensor->name, ".ffn_down_exps.")) {
        shape->grains[PART_FEED_FORWARD] = (uint64_t)MAX(tensor->ne[0] / block, 1);
    } else if (strstr(tensor->name, ".attn_output.") && sample->heads) {
        int64_t group = sample->heads / sample->kv_heads * sample->head_width;
        int64_t grain = group;
        while (grain % block) grain += group;
        shape->grains[PART_ATTENTION] = (uint64_t)MAX(tensor->ne[0] / grain, 1);
    }
}

static void count_tensor(struct tally *tally, const struct ggml_tensor *tensor) {
    struct model_shape *shape = tally->shape;
    bool is_matrix = tensor->ne[1] > 1 && strstr(tensor->name, ".weight");
    bool of_experts = tally->experts_used && tensor->ne[2] > 1 && strstr(tensor->name, "exps");
    double used = of_experts ? MIN((double)tally->experts_used / (double)tensor->ne[2], 1) : 1;
    double bytes = (double)ggml_nbytes(tensor);
    struct work work = {bytes, used * bytes, is_matrix ? used * (double)ggml_nelements(tensor) : 0};
    const char *block = strstr(tensor->name, "blk.");
    if (!block) {
        if (strcmp(tensor->name, "output.weight") == 0) tally->output = work;
        if (strcmp(tensor->name, "token_embd.weight") != 0) return;
        tally->embedding = work;
        shape->vocabulary = (uint64_t)tensor->ne[1];
        return;
    }
    unsigned long layer = strtoul(block + strlen("blk."), NULL, 10);
    if (layer >= tally->computed_layers) return;
    work_add(&tally->layers[layer], work);
    if (!strstr(tensor->name, ".ffn_")) work_add(&tally->attention, work);
    if (!is_matrix) return;
    note_grains(shape, tensor);
    if (layer != tally->computed_layers / 2) return;
    tally->sample_matrices++;
    tally->sample_multiply_adds[tensor->type] += work.multiply_adds;
}

// llama.cpp takes the first file of a split model, and finds the others by their names.
static status split_path(const char *any, unsigned index, unsigned count, char path[PATH_MAX],
                         struct error *error) {
    char ending[32];
    size_t ending_length = (size_t)snprintf(ending, sizeof ending, "-of-%05u.gguf", count);
    size_t length = strlen(any);
    if (length < SPLIT_SUFFIX_LENGTH || strcmp(any + length - ending_length, ending) != 0) {
        return FAIL(error, STATUS_INVALID, "%s is one of %u files, whose names must end like " SPLIT_SUFFIX,
                    any, count, 1u, count);
    }
    snprintf(path, PATH_MAX, "%.*s" SPLIT_SUFFIX, (int)(length - SPLIT_SUFFIX_LENGTH), any, index + 1, count);
    return STATUS_OK;
}

static status open_file(const char *path, struct gguf_context **file, struct ggml_context **tensors,
                        struct error *error) {
    struct stat facts;
    FILE *stream = fopen(path, "rbe");
    if (!stream) return FAIL(error, STATUS_INVALID, "cannot read %s: %s", path, strerror(errno));
    bool is_file = fstat(fileno(stream), &facts) == 0 && S_ISREG(facts.st_mode);
    fclose(stream);
    *file = is_file ? gguf_init_from_file(path, (struct gguf_init_params){true, tensors}) : NULL;
    if (!*file) return FAIL(error, STATUS_INVALID, "%s is not a GGUF file", path);
    int64_t last = gguf_get_n_tensors(*file) - 1;
    if (last < 0) return STATUS_OK;
    size_t end =
        gguf_get_data_offset(*file) + gguf_get_tensor_offset(*file, last) + gguf_get_tensor_size(*file, last);
    if (end <= (uint64_t)facts.st_size) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "%s is cut short, at %lld of %zu bytes; download it again", path,
                (long long)facts.st_size, end);
}

enum visit { VISIT_ANY, VISIT_FIRST, VISIT_LATER };

static status visit_file(struct tally *tally, const char *path, enum visit visit, struct error *error) {
    struct gguf_context *file = NULL;
    struct ggml_context *tensors = NULL;
    status result = open_file(path, &file, &tensors, error);
    if (result == STATUS_OK && visit == VISIT_ANY) {
        tally->file_count = (uint16_t)number_at(file, "split", "count");
        if (tally->file_count <= 1) visit = VISIT_FIRST;
    }
    if (result == STATUS_OK && visit == VISIT_FIRST) result = read_metadata(tally, file, error);
    if (result == STATUS_OK && visit != VISIT_ANY) {
        for (const struct ggml_tensor *tensor = ggml_get_first_tensor(tensors); tensor;
             tensor = ggml_get_next_tensor(tensors, (struct ggml_tensor *)tensor)) {
            count_tensor(tally, tensor);
        }
    }
    if (file) {
        gguf_free(file);
        ggml_free(tensors);
    }
    return result;
}

// Each type gets matrices in proportion to its part of the layer's arithmetic.
static void recast_sample(const struct tally *tally, struct layer_sample *sample) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++)
        sample->multiply_adds += tally->sample_multiply_adds[type];
    size_t count = MIN(tally->sample_matrices, MAX_SAMPLE_MATRICES);
    double reached = 0;
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        reached += tally->sample_multiply_adds[type] / sample->multiply_adds * (double)count;
        while ((double)sample->matrix_count + 0.5 < reached) sample->types[sample->matrix_count++] = type;
    }
}

static void ignore_log(enum ggml_log_level level, const char *text, void *context) {
    (void)level, (void)text, (void)context;
}

status model_shape_read(const char *path, struct model_shape *shape, struct error *error) {
    *shape = (struct model_shape){.grains = {1, 1, 1}};
    struct tally tally = {.shape = shape};
    ggml_log_set(ignore_log, NULL);
    snprintf(shape->path, sizeof shape->path, "%s", path);
    TRY(visit_file(&tally, path, VISIT_ANY, error));
    for (unsigned i = 0; tally.file_count > 1 && i < tally.file_count; i++) {
        char later[PATH_MAX];
        char *part = i ? later : shape->path;
        TRY(split_path(path, i, tally.file_count, part, error));
        TRY(visit_file(&tally, part, i ? VISIT_LATER : VISIT_FIRST, error));
    }
    if (!shape->vocabulary || tally.layers[tally.computed_layers / 2].multiply_adds == 0) {
        return FAIL(error, STATUS_UNSUPPORTED, "%s does not hold the weights of a language model", path);
    }
    shape->is_head_tied = tally.output.stored_bytes == 0;
    struct work head = shape->is_head_tied ? tally.embedding : tally.output;
    for (unsigned i = 0; i <= shape->layer_count; i++) {
        shape->before[i + 1] = shape->before[i];
        work_add(&shape->before[i + 1], i < shape->layer_count ? tally.layers[i] : head);
    }
    shape->attention_fraction = tally.attention.read_bytes / shape->before[shape->layer_count].read_bytes;
    shape->stored_attention_fraction =
        tally.attention.stored_bytes / shape->before[shape->layer_count].stored_bytes;
    shape->grains[PART_HEAD] = shape->vocabulary;
    recast_sample(&tally, &shape->sample);
    return STATUS_OK;
}
