#include "cpu/layouts.h"

#include <stdlib.h>
#include <string.h>

#define CONVERSION_GRAIN_BYTES (64 * KIB)

// Slabs pay while few inputs are live. The gap and the slow average keep weights from going to and fro.
#define SLABS_BELOW_DENSITY 0.14f
#define PANELS_ABOVE_DENSITY 0.18f
#define DENSITY_MEMORY_USES 32

#define SLAB_MAX_STRIPS 8

struct region {
    uint8_t *data;
    size_t size_bytes;
    enum { REGION_PROPOSED, REGION_LAID, REGION_STANDARD } state;
    enum ggml_type type;
    size_t row_bytes;
    int64_t matrix_rows;
    int64_t slab_rows; // as they are or would be
    bool may_have_slabs, has_slabs;
    int use_count; // up to DENSITY_MEMORY_USES
    float density; // the average of its inputs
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

static size_t band_bytes(const struct kernels *kernels, const struct region *region) {
    return region->row_bytes * BAND_PANELS * kernels->lanes;
}

static int64_t matrix_count(const struct region *region) {
    return (int64_t)(region->size_bytes / region->row_bytes) / region->matrix_rows;
}

static void convert_slabs(void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const struct conversion *conversion = context;
    const struct region *region = conversion->region;
    const struct kernels *kernels = conversion->workspace->kernels;
    size_t row_bytes = region->row_bytes, slab_bytes = region->slab_rows * row_bytes;
    uint8_t *copy = alloc_resized(NULL, slab_bytes);
    int64_t per_matrix = region->matrix_rows / region->slab_rows;
    for (int64_t index = first; index < end; index++) {
        int64_t row = index / per_matrix * region->matrix_rows + index % per_matrix * region->slab_rows;
        uint8_t *slab = region->data + row * row_bytes;
        memcpy(copy, slab, slab_bytes);
        for (int64_t band = 0; band < region->slab_rows / kernels->lanes / BAND_PANELS; band++) {
            size_t at = band * band_bytes(kernels, region);
            if (region->has_slabs) {
                kernels->sparse[region->type].unpack((struct slab){copy, region->slab_rows, row_bytes}, band,
                                                     slab + at);
            } else {
                kernels->sparse[region->type].pack(copy + at, band,
                                                   (struct slab){slab, region->slab_rows, row_bytes});
            }
        }
    }
    free(copy);
}

static void set_slabs(const struct workspace *workspace, struct region *region, bool has_slabs) {
    if (region->has_slabs == has_slabs) return;
    struct conversion conversion = {workspace, region};
    pool_run(workspace->pool, matrix_count(region) * (region->matrix_rows / region->slab_rows), 1,
             convert_slabs, &conversion);
    region->has_slabs = has_slabs;
}

// Lays out a proposed region, or restores a laid one.
static void convert(struct layouts *layouts, struct region *region) {
    const struct workspace *workspace = layouts->workspace;
    int lanes = workspace->kernels->lanes;
    set_slabs(workspace, region, false);
    int64_t grain = (int64_t)(CONVERSION_GRAIN_BYTES / (lanes * region->row_bytes)) + 1;
    struct conversion conversion = {workspace, region};
    pool_run(workspace->pool, matrix_count(region) * (region->matrix_rows / lanes), grain, convert_panels,
             &conversion);
    layouts->generation++;
}

// Memory delivers long runs faster, so slabs are as tall as they can be while the threads get equal shares.
static int64_t choose_slab_rows(int64_t matrix_rows, int thread_count) {
    int64_t strips = SLAB_MAX_STRIPS;
    while (strips > 1 && matrix_rows / STRIP_ROWS % (strips * thread_count)) strips--;
    return strips * STRIP_ROWS;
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
    region.slab_rows = choose_slab_rows(region.matrix_rows, layouts->workspace->thread_count);
    region.may_have_slabs =
        kernels->sparse[region.type].multiply && region.matrix_rows >= STRIP_ROWS &&
        band_bytes(kernels, &region) + region.row_bytes * kernels->lanes <= THREAD_STAGING_BYTES;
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

int64_t layouts_adapt(struct layouts *layouts, const struct ggml_tensor *weights, bool reads_slabs,
                      float density) {
    struct region *region = &layouts->regions[first_after(layouts, weights->data)];
    if (!reads_slabs || ggml_nbytes(weights) != region->size_bytes) region->may_have_slabs = false;
    region->use_count = MIN(region->use_count + 1, DENSITY_MEMORY_USES);
    region->density += (density - region->density) / (float)region->use_count;
    float limit = region->has_slabs ? PANELS_ABOVE_DENSITY : SLABS_BELOW_DENSITY;
    set_slabs(layouts->workspace, region, region->may_have_slabs && region->density < limit);
    return region->has_slabs ? region->slab_rows : 0;
}

void layouts_expose(struct layouts *layouts, const void *data, size_t size_bytes) {
    if (size_bytes == 0) return;
    for (size_t i = first_after(layouts, data); starts_before_end(layouts, i, data, size_bytes); i++) {
        struct region *region = &layouts->regions[i];
        if (region->state == REGION_LAID) convert(layouts, region);
        region->state = REGION_STANDARD;
    }
}

// A band that has been copied out of its slab.
struct band_copy {
    const uint8_t *place;
    uint8_t *panels;
};

// The panel at `offset` in a matrix, which is copied out if a slab holds it.
static const uint8_t *find_panel(const struct kernels *kernels, const struct region *region, uint8_t *matrix,
                                 size_t offset, struct band_copy *copy) {
    size_t slab_bytes = region->slab_rows * region->row_bytes, in_slab = offset % slab_bytes;
    if (!region->has_slabs || (int64_t)(offset / slab_bytes) == region->matrix_rows / region->slab_rows)
        return matrix + offset;
    size_t in_band = in_slab % band_bytes(kernels, region);
    if (copy->place != matrix + offset - in_band) {
        copy->place = matrix + offset - in_band;
        kernels->sparse[region->type].unpack(
            (struct slab){matrix + offset - in_slab, region->slab_rows, region->row_bytes},
            (int64_t)(in_slab / band_bytes(kernels, region)), copy->panels);
    }
    return copy->panels + in_band;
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
        struct band_copy band = {.panels = rows + panel_bytes};
        const uint8_t *end = MIN(data + size_bytes, region->data + region->size_bytes);
        for (const uint8_t *at = MAX(data, region->data), *stop; at < end; at = stop) {
            size_t in_matrix = (size_t)(at - region->data) % matrix_bytes;
            size_t in_panel = in_matrix % panel_bytes;
            size_t left_bytes = matrix_bytes - (in_matrix - in_panel);
            stop = at + MIN(MIN(panel_bytes, left_bytes) - in_panel, (size_t)(end - at));
            if (left_bytes < panel_bytes) continue; // the rows after a matrix's last panel
            const uint8_t *panel = find_panel(kernels, region, region->data + (at - in_matrix - region->data),
                                              in_matrix - in_panel, &band);
            kernels->quant[region->type].extract(panel, region->row_bytes, 0, kernels->lanes, rows);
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
