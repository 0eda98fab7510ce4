#include "client/answers.h"

#include "base/clock.h"
#include "base/log.h"
#include "client/failure.h"
#include "client/mismatch.h"
#include "client/sessions.h"
#include "client/stream.h"
#include "client/trace.h"
#include "wire/op_rules.h"

#include <stdlib.h>
#include <string.h>

// Past this many, all are forgotten; the ones in use come back at one trip each.
#define MAX_REMEMBERED 16384

struct remembered {
    struct remembered *next;
    struct answer answer;
    size_t key_size;
    uint8_t key[];
};

static void add_to_key(struct writer *key, const struct ggml_tensor *tensor, bool exact, bool with_width) {
    uint64_t kind[2] = {tensor ? 1u + tensor->type : 0, 0};
    if (tensor) kind[1] = (with_width ? (uint64_t)tensor->ne[0] << 1 : 0) | ggml_is_contiguous_rows(tensor);
    write_bytes(key, kind, sizeof kind);
    if (!tensor || !exact) return;
    write_bytes(key, tensor->ne, sizeof tensor->ne);
    write_bytes(key, tensor->nb, sizeof tensor->nb);
}

// The bucket for the tensor, whose key is left in `answers->key`.
static struct remembered **bucket_for(struct answers *answers, const struct ggml_tensor *tensor, bool exact) {
    struct writer *key = &answers->key;
    key->size = 0;
    bool computed = !op_is_layout_only(tensor->op);
    write_fixed(key, (computed ? (uint64_t)tensor->op << 1 : 0) | exact, 8);
    // The size of a head decides whether a GPU has flash attention, and llama.cpp goes by that answer.
    add_to_key(key, tensor, exact, tensor->op == GGML_OP_FLASH_ATTN_EXT);
    if (computed) {
        write_bytes(key, tensor->op_params, sizeof tensor->op_params);
        int count = GGML_MAX_SRC;
        while (count && !tensor->src[count - 1]) count--;
        for (int i = 0; i < count; i++)
            add_to_key(key, tensor->src[i], exact, tensor->op == GGML_OP_FLASH_ATTN_EXT && i == 0);
    }
    return &answers->buckets[hash_words((const uint64_t *)key->data, key->size / 8) % ANSWER_BUCKETS];
}

static const struct answer *recall(struct answers *answers, const struct ggml_tensor *tensor, bool exact) {
    for (const struct remembered *entry = *bucket_for(answers, tensor, exact); entry; entry = entry->next) {
        if (entry->key_size == answers->key.size &&
            memcmp(entry->key, answers->key.data, entry->key_size) == 0) {
            return &entry->answer;
        }
    }
    return NULL;
}

static void forget_all(struct answers *answers) {
    for (size_t i = 0; i < ANSWER_BUCKETS; i++) {
        while (answers->buckets[i]) {
            struct remembered *entry = answers->buckets[i];
            answers->buckets[i] = entry->next;
            free(entry);
        }
    }
    answers->count = 0;
}

static void remember(struct answers *answers, const struct ggml_tensor *tensor, bool exact,
                     struct answer answer) {
    if (answers->count == MAX_REMEMBERED) forget_all(answers);
    struct remembered **bucket = bucket_for(answers, tensor, exact);
    struct remembered *entry = alloc_resized(NULL, sizeof *entry + answers->key.size);
    *entry = (struct remembered){*bucket, answer, answers->key.size};
    memcpy(entry->key, answers->key.data, entry->key_size);
    *bucket = entry;
    answers->count++;
}

static struct answer ask(struct remote_device *device, const struct ggml_tensor *tensor) {
    struct remote *remote = device->remote;
    struct error error;
    if (flatten_question(&device->flattener, tensor, &error) != STATUS_OK) {
        mismatch_report(remote, tensor, error.text);
        return (struct answer){.supported = false};
    }
    struct message query = flat_graph_message(MESSAGE_QUERY, &device->flattener.graph, &device->scratch);
    query.device = device->index;
    sessions_ensure(remote);
    LOG_DEBUG("waiting for %s", device->name);
    int64_t start_ns = clock_now_ns();
    hub_lock(cluster.hub);
    remote->answered = false;
    stream_send_aside(remote, &query);
    while (!remote->answered && !cluster.failed) hub_wait(cluster.hub, 0, NEVER_NS);
    if (!remote->answered) failure_end_program();
    struct answer answer = remote->answer;
    trace_client_span("wait for answer", device, start_ns);
    hub_unlock(cluster.hub);
    return answer;
}

static struct answer answer_for_shape(struct remote_device *device, const struct ggml_tensor *tensor) {
    const struct answer *known = recall(&device->answers, tensor, true);
    if (known) return *known;
    struct answer answer = ask(device, tensor);
    remember(&device->answers, tensor, true, answer);
    return answer;
}

bool answers_supports_op(struct remote_device *device, const struct ggml_tensor *node) {
    if (op_is_layout_only(node->op)) return true;
    if (op_holds_function(node->op)) return false;
    cluster_lock();
    bool supported = recall(&device->answers, node, false) != NULL;
    if (!supported) {
        struct answer answer = answer_for_shape(device, node);
        supported = answer.supported;
        if (supported) remember(&device->answers, node, false, answer);
    }
    cluster_unlock();
    return supported;
}

size_t answers_alloc_size(struct remote_device *device, const struct ggml_tensor *tensor) {
    size_t size = ggml_nbytes(tensor);
    if (!device->description->pads_tensors || !size || !tensor_may_be_padded(tensor)) return size;
    cluster_lock();
    struct answer answer = answer_for_shape(device, tensor);
    cluster_unlock();
    return MAX(size, answer.alloc_size);
}
