#include "cpu/layouts.h"

#include <stdlib.h>
#include <string.h>

#define CONVERSION_GRAIN_BYTES (64 * KIB)

struct region {
    uint8_t *data;
    size_t size_bytes;
    enum { REGION_PROPOSED, REGION_LAID, REGION_STANDARD } state;
    enum ggml_type type;
    size_t row_bytes;
    int64_t matrix_rows;
};

static uintptr_t region_end(const struct region *region) {
    return (uintptr_t)region->data + region->size_bytes;
}

// The index of the first region that ends after `data`.
static size_t first_after(const struct layouts *layouts, const void *data) {
    size_t low = 0, high = layouts->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (region_end(&layouts->regions[middle]) <= (uintptr_t)data) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static bool starts_before_end(const struct layouts *layouts, size_t index, const void *data, size_t size) {
    return index < layouts->count && (uintptr_t)layouts->regions[index].data < (uintptr_t)data + size;
}

struct conversion {
    const struct workspace *workspace;
    const struct region *region;
};

static void convert_panels(void *context, int64_t first, int64_t end, int thread) {
    const struct conversion *conversion = context;
    const struct region *region = conversion->region;
    const struct kernels *kernels = conversion->workspace->kernels;
    uint8_t *copy = conversion->workspace->threads[thread].staging;
    int lanes = kernels->lanes;
    size_t row_bytes = region->row_bytes;
    int64_t per_matrix = region->matrix_rows / lanes;
    for (int64_t index = first; index < end; index++) {
        int64_t row = index / per_matrix * region->matrix_rows + index % per_matrix * lanes;
        uint8_t *panel = region->data + row * row_bytes;
        memcpy(copy, panel, lanes * row_bytes);
        if (region->state == REGION_PROPOSED) {
            kernels->quant[region->type].interleave(copy, row_bytes, lanes, row_bytes, panel);
        } else {
            kernels->quant[region->type].extract(copy, row_bytes, 0, lanes, panel);
        }
    }
}

// Lays out a proposed region, or restores a laid one.
static void convert(struct layouts *layouts, const struct region *region) {
    const struct workspace *workspace = layouts->workspace;
    int lanes = workspace->kernels->lanes;
    int64_t matrices = (int64_t)(region->size_bytes / region->row_bytes) / region->matrix_rows;
    int64_t grain = (int64_t)(CONVERSION_GRAIN_BYTES / (lanes * region->row_bytes)) + 1;
    struct conversion conversion = {workspace, region};
    pool_run(workspace->pool, matrices * (region->matrix_rows / lanes), grain, convert_panels, &conversion);
    layouts->generation++;
}

void layouts_release(struct layouts *layouts) {
    free(layouts->regions);
}

void layouts_propose(struct layouts *layouts, const struct ggml_tensor *weights) {
    const struct kernels *kernels = layouts->workspace->kernels;
    bool is_whole_leaf = weights->op == GGML_OP_NONE && !weights->view_src && ggml_is_contiguous(weights);
    if (!is_whole_leaf || !kernels->quant[weights->type].multiply || weights->ne[1] < kernels->lanes) return;
    struct region region = {.data = weights->data,
                            .size_bytes = ggml_nbytes(weights),
                            .state = REGION_PROPOSED,
                            .type = weights->type,
                            .row_bytes = weights->nb[1],
                            .matrix_rows = weights->ne[1]};
    if (region.row_bytes * kernels->lanes > THREAD_STAGING_BYTES) return;
    size_t index = first_after(layouts, region.data);
    if (starts_before_end(layouts, index, region.data, region.size_bytes)) return;
    if (layouts->count == layouts->capacity) {
        layouts->capacity = MAX(2 * layouts->capacity, 64);
        layouts->regions = alloc_resized(layouts->regions, layouts->capacity * sizeof region);
    }
    memmove(layouts->regions + index + 1, layouts->regions + index,
            (layouts->count++ - index) * sizeof region);
    layouts->regions[index] = region;
}

void layouts_commit(struct layouts *layouts) {
    for (size_t index = 0; index < layouts->count; index++) {
        struct region *region = &layouts->regions[index];
        if (region->state != REGION_PROPOSED) continue;
        convert(layouts, region);
        region->state = REGION_LAID;
    }
}

// The region's own shape, or a run of its one matrix's rows that splits no panel.
static bool fits_panels(const struct region *region, int lanes, const struct ggml_tensor *weights) {
    uintptr_t start = (uintptr_t)weights->data, end = start + ggml_nbytes(weights);
    if (start < (uintptr_t)region->data || end > region_end(region)) return false;
    if (end - start == region->size_bytes) return region->matrix_rows == weights->ne[1];
    return region->size_bytes == region->matrix_rows * region->row_bytes && ggml_is_matrix(weights) &&
           !weights->view_src && (start - (uintptr_t)region->data) % (lanes * region->row_bytes) == 0 &&
           (weights->ne[1] % lanes == 0 || end == region_end(region));
}

bool layouts_holds(const struct layouts *layouts, const struct ggml_tensor *weights) {
    size_t index = first_after(layouts, weights->data);
    if (index == layouts->count) return false;
    const struct region *region = &layouts->regions[index];
    return region->state != REGION_STANDARD && region->type == weights->type &&
           region->row_bytes == weights->nb[1] && ggml_is_contiguous(weights) &&
           fits_panels(region, layouts->workspace->kernels->lanes, weights);
}

void layouts_expose(struct layouts *layouts, const void *data, size_t size_bytes) {
    if (size_bytes == 0) return;
    for (size_t i = first_after(layouts, data); starts_before_end(layouts, i, data, size_bytes); i++) {
        struct region *region = &layouts->regions[i];
        if (region->state == REGION_LAID) convert(layouts, region);
        region->state = REGION_STANDARD;
    }
}

void layouts_read(const struct layouts *layouts, const uint8_t *data, size_t size_bytes, uint8_t *copy) {
    const struct kernels *kernels = layouts->workspace->kernels;
    uint8_t *rows = layouts->workspace->threads[0].staging;
    memcpy(copy, data, size_bytes);
    for (size_t i = first_after(layouts, data); starts_before_end(layouts, i, data, size_bytes); i++) {
        const struct region *region = &layouts->regions[i];
        if (region->state != REGION_LAID) continue;
        size_t panel_bytes = kernels->lanes * region->row_bytes;
        size_t matrix_bytes = region->matrix_rows * region->row_bytes;
        const uint8_t *end = MIN(data + size_bytes, region->data + region->size_bytes);
        for (const uint8_t *at = MAX(data, region->data), *stop; at < end; at = stop) {
            size_t in_matrix = (size_t)(at - region->data) % matrix_bytes;
            size_t in_panel = in_matrix % panel_bytes;
            size_t left_bytes = matrix_bytes - (in_matrix - in_panel);
            stop = at + MIN(MIN(panel_bytes, left_bytes) - in_panel, (size_t)(end - at));
            if (left_bytes < panel_bytes) continue; // the rows after a matrix's last panel
            kernels->quant[region->type].extract(at - in_panel, region->row_bytes, 0, kernels->lanes, rows);
            memcpy(copy + (at - data), rows + in_panel, (size_t)(stop - at));
        }
    }
}

void layouts_forget(struct layouts *layouts, const void *data, size_t size_bytes) {
    size_t first = first_after(layouts, data), end = first;
    while (size_bytes && starts_before_end(layouts, end, data, size_bytes)) end++;
    if (first == end) return;
    memmove(layouts->regions + first, layouts->regions + end,
            (layouts->count - end) * sizeof *layouts->regions);
    layouts->count -= end - first;
    layouts->generation++;
}
