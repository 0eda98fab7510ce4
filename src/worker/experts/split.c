#include "worker/experts/split.h"

#include "worker/detour.h"
#include "worker/experts/buffers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

// A batch this large is evidence enough to move experts for its own sake, before it is computed.
#define PROMPT_TOKENS 32
#define TOKENS_PER_REPLACEMENT 8

static size_t row_bytes_of(const struct block *block) {
    return block_result(block)->ne[0] * sizeof(float);
}

static size_t take(size_t *size, size_t more, size_t alignment) {
    size_t start = *size;
    *size += GGML_PAD(more, alignment);
    return start;
}

struct bench_layout bench_layout_for(const struct device *device, const struct block *block) {
    size_t alignment = MAX(device->description->alignment, 64);
    size_t choices = (size_t)ggml_nelements(block->ids);
    size_t shares = (choices + MAX_SHARE_CHOICES - 1) / MAX_SHARE_CHOICES;
    size_t row_bytes = row_bytes_of(block);
    size_t work_bytes = 0;
    size_t trailing_bytes = 0;
    share_measure(device, block, &work_bytes, &trailing_bytes);
    struct bench_layout layout = {.list_bytes =
                                      GGML_PAD(MIN(choices, MAX_SHARE_CHOICES) * sizeof(int32_t), alignment),
                                  .result_rows = choices + (trailing_bytes + row_bytes - 1) / row_bytes};
    size_t size = GGML_PAD(choices * sizeof(int32_t), alignment);
    layout.lists = take(&size, 2 * shares * layout.list_bytes, alignment);
    layout.results = take(&size, layout.result_rows * row_bytes, alignment);
    layout.work = take(&size, work_bytes, alignment);
    layout.gpu_bytes = size;
    layout.gpu_control = take(&size, layout.results, alignment);
    layout.ids = take(&size, ggml_nbytes(block->ids), alignment);
    layout.input = take(&size, ggml_nbytes(block->input), alignment);
    layout.host_bytes = size;
    return layout;
}

static uint8_t *base_of(ggml_backend_buffer_t bench) {
    return ggml_backend_buffer_get_base(bench);
}

// The offset of the id of a side's choice. That of its row follows by `list_bytes`.
static size_t list_offset(const struct bench_layout *layout, int64_t choice) {
    return layout->lists + (size_t)(choice / MAX_SHARE_CHOICES) * 2 * layout->list_bytes +
           (size_t)(choice % MAX_SHARE_CHOICES) * sizeof(int32_t);
}

static struct share build(const struct tiers *tiers, const struct split *split, bool is_gpu, int64_t first,
                          int64_t count) {
    const struct bench_layout *layout = &split->layout;
    ggml_backend_buffer_t bench = is_gpu ? tiers->gpu_bench : tiers->host_bench;
    uint8_t *ids = base_of(bench) + list_offset(layout, first);
    struct share_site site = {.is_gpu = is_gpu,
                              .bench = bench,
                              .ids = ids,
                              .rows = ids + layout->list_bytes,
                              .results = base_of(bench) + layout->results +
                                         (size_t)first * row_bytes_of(&split->block),
                              .work = base_of(bench) + layout->work,
                              .input_buffer = is_gpu ? split->input.buffer : bench,
                              .input = is_gpu ? split->input.data : base_of(bench) + layout->input};
    return share_build(tiers->device, &split->block, split->bank, &site, count);
}

static bool gpu_takes(const struct tiers *tiers, const struct split *split, int64_t count) {
    struct share share = build(tiers, split, true, 0, count);
    bool takes = true;
    for (int i = 0; i < share.graph->node_count; i++)
        takes &= ggml_backend_dev_supports_op(tiers->device->handle, share.graph->nodes[i]);
    share_free(&share);
    return takes;
}

static struct ggml_tensor matrix(enum ggml_type type, int64_t width, int64_t height,
                                 ggml_backend_buffer_t buffer, void *address) {
    size_t row_bytes = ggml_row_size(type, width);
    return (struct ggml_tensor){
        .type = type,
        .buffer = buffer,
        .ne = {width, height, 1, 1},
        .nb = {ggml_type_size(type), row_bytes, row_bytes * height, row_bytes * height},
        .data = address};
}

static bool locate_bytes(const struct ggml_tensor *tensor, struct ggml_tensor *bytes) {
    *bytes = matrix(GGML_TYPE_I8, (int64_t)ggml_nbytes(tensor), 1, NULL, NULL);
    return tiered_tensor_locate(tensor, bytes);
}

struct split *split_new(struct tiers *tiers, const struct block *block, struct bank *bank) {
    struct split *split = alloc_zeroed(1, sizeof *split);
    struct bench_layout layout = bench_layout_for(tiers->device, block);
    ggml_backend_buffer_t bench = tiers->gpu_bench;
    int64_t width = block_result(block)->ne[0];
    int64_t choices = ggml_nelements(block->ids);
    *split = (struct split){.block = *block,
                            .bank = bank,
                            .layout = layout,
                            .results = matrix(GGML_TYPE_F32, width, (int64_t)layout.result_rows, bench,
                                              base_of(bench) + layout.results),
                            .order = matrix(GGML_TYPE_I32, choices, 1, bench, base_of(bench)),
                            .merge = matrix(GGML_TYPE_F32, width, choices, NULL, NULL)};
    split->merge.op = GGML_OP_GET_ROWS;
    split->merge.flags = GGML_TENSOR_FLAG_COMPUTE;
    split->merge.src[0] = &split->results;
    split->merge.src[1] = &split->order;
    if (locate_bytes(block->ids, &split->ids) && locate_bytes(block->input, &split->input) &&
        tiered_tensor_locate(block_result(block), &split->merge) &&
        detour_is_needless(tiers->device, &split->merge) &&
        (!bank->memory ||
         (gpu_takes(tiers, split, 1) && gpu_takes(tiers, split, MIN(choices, MAX_SHARE_CHOICES)))))
        return split;
    free(split);
    return NULL;
}

void split_free(struct split *split) {
    for (size_t i = 0; split && i < MAX_KEPT_CHOICES; i++) share_free(&split->kept[i]);
    free(split);
}

static int32_t chosen_expert(const struct split *split, const uint8_t *host, int64_t choice) {
    const struct ggml_tensor *ids = split->block.ids;
    return *(const int32_t *)(host + split->layout.ids + choice / ids->ne[0] * ids->nb[1] +
                              choice % ids->ne[0] * ids->nb[0]);
}

static status count_choices(const struct split *split, const uint8_t *host, int32_t *counts,
                            struct error *error) {
    memset(counts, 0, split->block.expert_count * sizeof *counts);
    for (int64_t choice = 0, end = ggml_nelements(split->block.ids); choice < end; choice++) {
        int32_t expert = chosen_expert(split, host, choice);
        if (expert < 0 || expert >= split->block.expert_count) {
            return FAIL(error, STATUS_INVALID, "MUL_MAT_ID was given expert %" PRId32 " of %" PRId32, expert,
                        split->block.expert_count);
        }
        counts[expert]++;
    }
    return STATUS_OK;
}

// Writes both sides' lists, sorted by expert so that each is read once, and returns the number of hits. The
// hits' results will fill the first rows, and the misses' the last.
static int64_t sort_choices(const struct split *split, uint8_t *host, int32_t *counts) {
    const struct bench_layout *layout = &split->layout;
    const struct ggml_tensor *input = split->block.input;
    const int32_t *slots = split->bank->ranking.slots;
    int32_t totals[2] = {0}; // of misses and of hits
    for (int32_t expert = 0; expert < split->block.expert_count; expert++) {
        int32_t *total = &totals[slots[expert] != NO_SLOT];
        *total += counts[expert];
        counts[expert] = *total;
    }
    int32_t *order = (int32_t *)(host + layout->gpu_control);
    int64_t per_token = split->block.ids->ne[0];
    for (int64_t choice = totals[0] + totals[1] - 1; choice >= 0; choice--) {
        int32_t expert = chosen_expert(split, host, choice);
        bool is_hit = slots[expert] != NO_SLOT;
        int32_t place = --counts[expert];
        uint8_t *entry = host + (is_hit ? layout->gpu_control : 0) + list_offset(layout, place);
        *(int32_t *)entry = is_hit ? slots[expert] : expert;
        *(int32_t *)(entry + layout->list_bytes) =
            (int32_t)(choice / per_token * input->ne[1] + choice % per_token % input->ne[1]);
        order[choice] = is_hit ? place : (int32_t)layout->result_rows - totals[0] + place;
    }
    return totals[1];
}

static status queue_hits(struct tiers *tiers, struct split *split, int64_t hits, struct error *error) {
    const struct bench_layout *layout = &split->layout;
    size_t size = hits ? list_offset(layout, hits - 1) + layout->list_bytes + sizeof(int32_t) : layout->lists;
    struct ggml_tensor control = matrix(GGML_TYPE_I8, (int64_t)size, 1, tiers->gpu_bench, split->order.data);
    ggml_backend_tensor_set_async(tiers->device->backend, &control,
                                  base_of(tiers->host_bench) + layout->gpu_control, 0, size);
    for (int64_t first = 0; first < hits; first += MAX_SHARE_CHOICES) {
        struct share passing = {0};
        struct share *share = hits <= MAX_KEPT_CHOICES ? &split->kept[hits - 1] : &passing;
        if (!share->graph) *share = build(tiers, split, true, first, MIN(hits - first, MAX_SHARE_CHOICES));
        status result = device_queue_graph(tiers->device, share->graph, error);
        share_free(&passing);
        TRY(result);
    }
    return STATUS_OK;
}

static status compute_misses(struct tiers *tiers, struct split *split, int64_t misses, struct error *error) {
    for (int64_t first = 0; first < misses; first += MAX_SHARE_CHOICES) {
        struct share share = build(tiers, split, false, first, MIN(misses - first, MAX_SHARE_CHOICES));
        struct engine_plan *plan = NULL;
        status result = engine_prepare(tiers->engine, share.graph, &plan, error);
        if (result == STATUS_OK) result = engine_run(tiers->engine, plan, error);
        engine_plan_free(plan);
        share_free(&share);
        TRY(result);
    }
    size_t size = (size_t)misses * row_bytes_of(&split->block);
    ggml_backend_tensor_set_async(tiers->device->backend, &split->results,
                                  base_of(tiers->host_bench) + split->layout.results,
                                  ggml_nbytes(&split->results) - size, size);
    return STATUS_OK;
}

status split_run(struct tiers *tiers, struct split *split, bool bank_is_idle, struct error *error) {
    ggml_backend_t gpu = tiers->device->backend;
    uint8_t *host = base_of(tiers->host_bench);
    int64_t tokens = split->block.ids->ne[1];
    int64_t choices = ggml_nelements(split->block.ids);
    int64_t replacements = 1 + tokens / TOKENS_PER_REPLACEMENT;
    // The GPU is still at work on what comes before the block, so the copying delays little.
    if (bank_is_idle && tokens < PROMPT_TOKENS) bank_adapt(tiers, split->bank, replacements);
    ggml_backend_tensor_get_async(gpu, &split->ids, host + split->layout.ids, 0, ggml_nbytes(&split->ids));
    ggml_backend_tensor_get_async(gpu, &split->input, host + split->layout.input, 0,
                                  ggml_nbytes(&split->input));
    ggml_backend_synchronize(gpu);
    int32_t counts[MAX_EXPERTS];
    TRY(count_choices(split, host, counts, error));
    bool counts_as_use = !block_is_warm_up(&split->block);
    if (counts_as_use) {
        ranking_note(&split->bank->ranking, counts, tokens);
        bank_adapt(tiers, split->bank, tokens < PROMPT_TOKENS ? 0 : replacements);
    }
    int64_t hits = sort_choices(split, host, counts);
    if (counts_as_use) {
        tiers->vram.counts.choices += (uint64_t)choices;
        tiers->vram.counts.hits += (uint64_t)hits;
    }
    TRY(queue_hits(tiers, split, hits, error));
    return hits < choices ? compute_misses(tiers, split, choices - hits, error) : STATUS_OK;
}
