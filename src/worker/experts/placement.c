#include "worker/experts/placement.h"

#include "base/clock.h"
#include "base/log.h"
#include "worker/experts/buffers.h"
#include "worker/session.h"

#include <stdlib.h>
#include <unistd.h>

// How long another session is given to make room. One that is frozen, or deep in a graph, takes longer.
#define PATIENCE_NS (2 * SECOND_NS)
#define POLL_MICROSECONDS 5000

// A slab moves as one, so it holds a small part of the budget at most, unless one tensor is larger.
#define SLABS_PER_BUDGET 16
#define MAX_SLAB_TENSORS 256

static uint64_t unneeded_bytes(const struct vram *vram) {
    return less(vram->terms.most_needed_bytes, vram->held_bytes[VRAM_NEEDED]);
}

// What must grow before another try is worthwhile. Others' experts yield when asked, unless they have failed
// to.
static uint64_t slack_bytes(const struct tiers *tiers) {
    const struct vram *vram = &tiers->vram;
    return tiers->is_kept_waiting ? less(vram->terms.most_held_bytes, vram->held_bytes[VRAM_NEEDED])
                                  : unneeded_bytes(vram);
}

static bool overflow(struct tiers *tiers, const char *what) {
    tiers->overflowed = true;
    tiers->overflow_slack_bytes = slack_bytes(tiers);
    if (!tiers->is_kept_waiting) tiers->vram.awaited_bytes = 0;
    vram_confer(&tiers->vram);
    if (!tiers->has_warned) {
        log_line("--vram-budget has no room on %s for %s of %s, so the CPU does that part, slowly; raise the "
                 "budget, or lower -c, -ub or -ngl",
                 tiers->device->description->name, what, session.client_name.text);
    }
    tiers->has_warned = true;
    return false;
}

void placement_reconsider(struct tiers *tiers) {
    if (!tiers->overflowed || slack_bytes(tiers) <= tiers->overflow_slack_bytes) return;
    tiers->overflowed = tiers->is_kept_waiting = false;
    tiers->vram.awaited_bytes = 0;
    tiers->generation++;
}

// What something of this rank could have, if all that yields to it did.
static uint64_t reach_bytes(struct tiers *tiers, enum slab_rank rank) {
    vram_confer(&tiers->vram);
    uint64_t bytes = unneeded_bytes(&tiers->vram);
    for (const struct slab *slab = tiers->slabs; slab; slab = slab->next) {
        if (slab->rank > rank) bytes += vram_cost(slab->size);
    }
    return bytes;
}

static bool make_room(struct tiers *tiers, uint64_t bytes, enum slab_rank rank) {
    struct vram *vram = &tiers->vram;
    if (bytes > reach_bytes(tiers, rank)) return false;
    while (unneeded_bytes(vram) < bytes) {
        struct slab *last = NULL;
        for (struct slab *slab = tiers->slabs; slab; slab = slab->next) {
            if (slab->rank > (last ? last->rank : rank)) last = slab;
        }
        if (!last) return false;
        slab_evict(last);
    }
    int64_t deadline_ns = clock_now_ns() + (tiers->is_kept_waiting ? 0 : PATIENCE_NS);
    for (;; usleep(POLL_MICROSECONDS)) {
        bool has_room = vram_reserve(vram, bytes);
        banks_shrink(tiers);
        tiers->is_kept_waiting = !has_room && !vram_reserve(vram, bytes);
        if (!tiers->is_kept_waiting || clock_now_ns() >= deadline_ns) return !tiers->is_kept_waiting;
    }
}

// ggml's GPU backends allocate for themselves, unseen: for operands that they convert to another type or make
// contiguous, and for partial results. This allows for the largest of each.
static uint64_t allowance_for(const struct ggml_cgraph *graph) {
    uint64_t weights = 0;
    uint64_t inputs = 0;
    uint64_t partials = 0;
    for (int i = 0; i < graph->node_count; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) {
            if (!ggml_is_contiguous(node->src[0]))
                weights = MAX(weights, ggml_nelements(node->src[0]) * sizeof(ggml_fp16_t));
            inputs = MAX(inputs, ggml_nelements(node->src[1]) * sizeof(float));
            partials = MAX(partials, ggml_nbytes(node));
        } else if (node->op == GGML_OP_FLASH_ATTN_EXT) {
            uint64_t cached = ggml_nelements(node->src[1]) + ggml_nelements(node->src[2]);
            if (node->src[1]->type != GGML_TYPE_F16) weights = MAX(weights, cached * sizeof(ggml_fp16_t));
            // With few queries, the keys are shared out among many workgroups.
            partials = MAX(partials, ggml_nbytes(node) * (node->src[0]->ne[1] <= 8 ? 32 : 2));
        }
    }
    return vram_cost(weights) + vram_cost(inputs) + vram_cost(partials);
}

bool placement_admit(struct tiers *tiers, const struct ggml_cgraph *graph) {
    for (int i = 0; i < graph->node_count; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        if (!node_computes(node) || node->view_src || tiered_buffer_is_lifted(node->buffer)) continue;
        if (!make_room(tiers, vram_cost(node->buffer->size), SLAB_RESULTS) ||
            !tiered_buffer_lift(node->buffer))
            return overflow(tiers, "the compute buffer");
    }
    uint64_t more = less(allowance_for(graph), tiers->allowance_bytes);
    if (more && !(make_room(tiers, more, SLAB_RESULTS) && vram_lease(&tiers->vram, VRAM_NEEDED, more)))
        return overflow(tiers, "the scratch memory");
    tiers->allowance_bytes += more;
    return true;
}

bool placement_fit_benches(struct tiers *tiers, size_t gpu_bytes, size_t host_bytes) {
    if (!tiers->host_bench || tiers->host_bench->size < host_bytes) {
        // Only copies to and from pinned memory wait their turn on the GPU rather than hold us up.
        ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(tiers->device->handle);
        ggml_backend_buffer_free(tiers->host_bench);
        tiers->host_bench =
            ggml_backend_buft_alloc_buffer(pinned ? pinned : ggml_backend_cpu_buffer_type(), host_bytes);
        tiers->generation++;
    }
    if (gpu_bytes > tiers->gpu_bench_bytes &&
        make_room(tiers, vram_cost(gpu_bytes) - vram_cost(tiers->gpu_bench_bytes), SLAB_RESULTS)) {
        tiers->vram.awaited_bytes = vram_cost(gpu_bytes);
        vram_release(&tiers->vram, VRAM_NEEDED, tiers->gpu_bench, tiers->gpu_bench_bytes);
        tiers->gpu_bench = vram_allocate(&tiers->vram, VRAM_NEEDED, gpu_bytes);
        tiers->gpu_bench_bytes = tiers->gpu_bench ? gpu_bytes : 0;
        tiers->generation++;
    }
    return gpu_bytes <= tiers->gpu_bench_bytes ? tiers->host_bench != NULL
                                               : overflow(tiers, "the experts' results");
}

// The tensors of one rank, as they are cut into slabs.
struct cutter {
    const struct inflated_graph *inflated;
    const enum slab_rank *ranks; // by tensor
    enum slab_rank rank;
    size_t next;
    const struct ggml_tensor *tensors[MAX_SLAB_TENSORS];
    size_t count;
    size_t size;
};

static bool overlaps_any(const struct cutter *cutter, const struct ggml_tensor *tensor) {
    for (size_t i = 0; i < cutter->count; i++) {
        if (tensor_overlaps(cutter->tensors[i], tensor->data, ggml_nbytes(tensor))) return true;
    }
    return false;
}

static bool cut_slab(const struct tiers *tiers, struct cutter *cutter) {
    uint64_t most = MIN(session.config.experts.vram_budget_bytes / SLABS_PER_BUDGET,
                        tiers->device->description->max_buffer_bytes);
    cutter->count = cutter->size = 0;
    for (; cutter->next < cutter->inflated->tensor_count && cutter->count < MAX_SLAB_TENSORS;
         cutter->next++) {
        const struct ggml_tensor *tensor = &cutter->inflated->tensors[cutter->next];
        if (cutter->ranks[cutter->next] != cutter->rank || ggml_is_empty(tensor) ||
            !tiered_tensor_is_in_ram(tensor) || overlaps_any(cutter, tensor))
            continue;
        size_t room = tiered_tensor_room(tiers->device, tensor);
        if (cutter->count && (tensor->buffer != cutter->tensors[0]->buffer || cutter->size + room > most))
            break;
        cutter->tensors[cutter->count++] = tensor;
        cutter->size += room;
    }
    return cutter->count;
}

// Room is made for all the slabs at once, so that other sessions are waited for once.
static bool lift_rank(struct tiers *tiers, struct cutter *cutter) {
    uint64_t reach = 0;
    uint64_t total = 0;
    size_t slab_count = 0;
    bool all_fit = true;
    while (all_fit && cut_slab(tiers, cutter)) {
        if (!slab_count) reach = reach_bytes(tiers, cutter->rank);
        all_fit = total + vram_cost(cutter->size) <= reach;
        total += all_fit * vram_cost(cutter->size);
        slab_count += all_fit;
    }
    if (slab_count && !make_room(tiers, total, cutter->rank)) return false;
    for (cutter->next = 0; slab_count && cut_slab(tiers, cutter); slab_count--) {
        if (!tiered_tensors_lift(cutter->tensors, cutter->count, cutter->rank)) return false;
    }
    return all_fit;
}

static void raise_rank(const struct inflated_graph *inflated, enum slab_rank *ranks,
                       const struct ggml_tensor *tensor, enum slab_rank rank) {
    if (!tensor) return;
    size_t index = (size_t)((tensor->view_src ? tensor->view_src : tensor) - inflated->tensors);
    ranks[index] = MAX(ranks[index], rank);
}

void placement_lift_leaves(struct tiers *tiers, const struct inflated_graph *inflated,
                           const struct block *blocks, size_t block_count) {
    enum slab_rank *ranks = alloc_zeroed(inflated->tensor_count, sizeof *ranks);
    const struct ggml_cgraph *graph = inflated->graph;
    for (int i = 0; i < graph->node_count; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        if (block_count && blocks->nodes == graph->nodes + i) {
            raise_rank(inflated, ranks, blocks->ids, SLAB_WEIGHTS);
            raise_rank(inflated, ranks, blocks->input, SLAB_WEIGHTS);
            i += blocks->node_count - 1;
            blocks++, block_count--;
        } else if (node_computes(node)) {
            raise_rank(inflated, ranks, node, SLAB_CACHE);
            for (int s = 0; s < GGML_MAX_SRC; s++) raise_rank(inflated, ranks, node->src[s], SLAB_WEIGHTS);
        }
    }
    if (!lift_rank(tiers, &(struct cutter){.inflated = inflated, .ranks = ranks, .rank = SLAB_WEIGHTS}))
        overflow(tiers, "some weights that are not experts");
    if (!lift_rank(tiers, &(struct cutter){.inflated = inflated, .ranks = ranks, .rank = SLAB_CACHE}))
        overflow(tiers, "part of the KV cache");
    free(ranks);
}
