#include "client/heads.h"

#include "client/mirrors.h"

#include <stdlib.h>
#include <string.h>

// A share starts on a panel of the CPU engine's layouts, and at an address that every GPU can bind.
#define SHARE_ROWS 64
#define SHARE_ALIGNMENT 256

// The product, and then a scale or a soft cap.
#define MAX_TAIL_NODES 5

// One rank's rows of the last result. They lie packed at the start of that tensor's memory.
struct share {
    const struct ggml_tensor *result; // NULL if the rank's last graph was not cut
    void *address;
    int64_t first_row;
    int64_t end_row;
};

struct head {
    struct head *next;
    uint32_t rank_mask;
    struct share shares[MAX_DEVICES];
};

static struct head *heads;

struct head *head_open(uint32_t rank_mask) {
    struct head *head = alloc_zeroed(1, sizeof *head);
    cluster_lock();
    *head = (struct head){.next = heads, .rank_mask = rank_mask};
    heads = head;
    cluster_unlock();
    return head;
}

void head_close(struct head *head) {
    cluster_lock();
    struct head **place = &heads;
    while (*place != head) place = &(*place)->next;
    *place = head->next;
    cluster_unlock();
    free(head);
}

void heads_forget(const struct remote_device *device, uint64_t handle) {
    for (struct head *head = heads; head; head = head->next) {
        struct share *share = &head->shares[device->rank];
        if (location_of(&(struct ggml_tensor){.data = share->address}, 0).buffer == handle)
            share->result = NULL;
    }
}

static bool is_plain_matrix(const struct ggml_tensor *tensor) {
    return ggml_is_matrix(tensor) && ggml_is_contiguous(tensor) && !tensor->view_src &&
           !ggml_is_empty(tensor);
}

// How many nodes end the graph, from a product with a leaf through ops on single values to an output that no
// node reads. 0 if it ends in any other way.
static int tail_length(const struct ggml_cgraph *graph) {
    for (int length = 1; length <= MIN(graph->node_count, MAX_TAIL_NODES); length++) {
        struct ggml_tensor *const *node = &graph->nodes[graph->node_count - length];
        bool is_in_chain = length == 1
                               ? node[0]->flags & GGML_TENSOR_FLAG_OUTPUT && !graph_use_count(graph, node[0])
                               : tensor_is_private(graph, node[0], 1) && node[1]->src[0] == node[0];
        if (!is_in_chain || node[0]->type != GGML_TYPE_F32 || !is_plain_matrix(node[0])) return 0;
        if (node[0]->op == GGML_OP_MUL_MAT)
            return node[0]->src[0]->op == GGML_OP_NONE && is_plain_matrix(node[0]->src[0]) ? length : 0;
        if (node[0]->op != GGML_OP_SCALE && node[0]->op != GGML_OP_UNARY) return 0;
    }
    return 0;
}

// A rank's share follows its part of the model, which is what the user or the plan found it good for.
static int64_t first_row_of(const struct mirror *mirror, unsigned rank, const struct ggml_tensor *weights) {
    if (!(mirror->rank_mask >> rank)) return weights->ne[1];
    double before = 0;
    double total = 0;
    for (unsigned other = 0; other < MAX_DEVICES; other++) {
        double load = mirror->rank_mask >> other & 1 ? (double)mirror->copies[other].load_bytes + 1 : 0;
        total += load;
        if (other < rank) before += load;
    }
    int64_t step = SHARE_ROWS;
    while (step * weights->nb[1] % SHARE_ALIGNMENT) step *= 2;
    int64_t steps = (int64_t)((double)weights->ne[1] * before / total / (double)step + 0.5);
    return MIN(steps * step, weights->ne[1]);
}

static status run_share(struct remote_device *device, const struct ggml_cgraph *graph, int length,
                        const struct share *share, struct error *error) {
    int first = graph->node_count - length;
    int64_t rows = share->end_row - share->first_row;
    struct ggml_tensor weights = *graph->nodes[first]->src[0];
    weights.data = (uint8_t *)weights.data + share->first_row * weights.nb[1];
    weights.ne[1] = rows;
    weights.nb[2] = weights.nb[3] = rows * weights.nb[1];

    struct ggml_cgraph cut = *graph;
    cut.nodes = alloc_zeroed(graph->node_count, sizeof(struct ggml_tensor *));
    memcpy(cut.nodes, graph->nodes, first * sizeof(struct ggml_tensor *));
    struct ggml_tensor tail[MAX_TAIL_NODES];
    for (int i = 0; i < length; i++) {
        tail[i] = *graph->nodes[first + i];
        tail[i].src[0] = i ? &tail[i - 1] : &weights;
        tail[i].ne[0] = rows;
        tail[i].nb[1] = rows * sizeof(float);
        tail[i].nb[2] = tail[i].nb[3] = tail[i].ne[1] * tail[i].nb[1];
        cut.nodes[first + i] = &tail[i];
    }
    status result = graph_cache_run(device, &cut, error);
    free(cut.nodes);
    return result;
}

status head_run(struct head *head, struct remote_device *device, const struct ggml_cgraph *graph,
                struct error *error) {
    struct share *share = &head->shares[device->rank];
    share->result = NULL;
    int length = tail_length(graph);
    const struct ggml_tensor *weights = length ? graph->nodes[graph->node_count - length]->src[0] : NULL;
    const struct mirror *mirror = weights ? mirrors_find(weights, head->rank_mask) : NULL;
    if (!mirror) return graph_cache_run(device, graph, error);
    const struct ggml_tensor *result = graph->nodes[graph->node_count - 1];
    *share = (struct share){result, result->data, first_row_of(mirror, device->rank, weights),
                            first_row_of(mirror, device->rank + 1, weights)};
    return run_share(device, graph, length, share, error);
}

static bool find_shares(const struct ggml_tensor *tensor, struct head *found) {
    unsigned rank = device_of(tensor)->rank;
    cluster_lock();
    const struct head *head = heads;
    while (head && (head->shares[rank].result != tensor || head->shares[rank].address != tensor->data))
        head = head->next;
    if (head) *found = *head;
    cluster_unlock();
    return head;
}

// Bytes [start, end) of each of `count` tokens' results.
struct excerpt {
    size_t first_token;
    size_t count;
    size_t start;
    size_t end;
};

static void collect(const struct head *head, struct excerpt excerpt, uint8_t *data, uint64_t claimant,
                    uint64_t tickets[MAX_DEVICES]) {
    for (unsigned rank = 0; rank < MAX_DEVICES; rank++) {
        const struct share *share = &head->shares[rank];
        size_t share_start = share->first_row * sizeof(float);
        size_t share_bytes = (share->end_row - share->first_row) * sizeof(float);
        size_t start = MAX(excerpt.start, share_start);
        size_t end = MIN(excerpt.end, share_start + share_bytes);
        if (start >= end) continue;
        struct rows rows = {excerpt.first_token * share_bytes + start - share_start, end - start,
                            excerpt.count, share_bytes, excerpt.end - excerpt.start};
        tickets[rank] = transfer_read(&(struct ggml_tensor){.data = share->address},
                                      data + (start - excerpt.start), rows, claimant);
    }
}

void heads_read(const struct ggml_tensor *tensor, void *data, struct rows rows, uint64_t claimant,
                uint64_t tickets[MAX_DEVICES]) {
    if (!rows.size || !rows.count) return;
    struct head head;
    if (!find_shares(tensor, &head)) {
        tickets[device_of(tensor)->rank] = transfer_read(tensor, data, rows, claimant);
        return;
    }
    size_t token_bytes = tensor->nb[1];
    for (size_t row = 0; row < rows.count; row++) {
        for (size_t done = 0; done < rows.size;) {
            size_t offset = rows.offset + row * rows.tensor_stride + done;
            size_t start = offset % token_bytes;
            size_t left = rows.size - done;
            struct excerpt excerpt = {offset / token_bytes, start ? 1 : MAX(left / token_bytes, 1), start,
                                      MIN(start + left, token_bytes)};
            collect(&head, excerpt, (uint8_t *)data + row * rows.host_stride + done, claimant, tickets);
            done += excerpt.count * (excerpt.end - excerpt.start);
        }
    }
}
