#include "worker/experts/buffers.h"

#include "worker/experts/banks.h"

#include <stdlib.h>
#include <string.h>

// Bytes of a buffer that live on the GPU.
struct stretch {
    size_t offset;
    size_t size;
    size_t room; // its size, and the padding that the GPU wants after it
    struct slab *slab;
    uint8_t *address;
};

struct tiered_buffer {
    struct tiers *tiers;
    uint8_t *pages;
    struct stretch *stretches; // disjoint, by offset
    size_t stretch_count;
};

static size_t offset_of(const struct ggml_tensor *tensor) {
    return (size_t)((uint8_t *)tensor->data - ((struct tiered_buffer *)tensor->buffer->context)->pages);
}

// The index of the first stretch that ends after `offset`.
static size_t first_after(const struct tiered_buffer *self, size_t offset) {
    size_t low = 0;
    for (size_t high = self->stretch_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (self->stretches[middle].offset + self->stretches[middle].size <= offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

// The first part of a range that lives in one place. Its buffer is NULL if that is RAM.
static struct region first_part(const struct tiered_buffer *self, size_t offset, size_t size) {
    size_t index = first_after(self, offset);
    struct region part = {self->tiers->device, NULL, self->pages + offset, size};
    if (index == self->stretch_count) return part;
    const struct stretch *stretch = &self->stretches[index];
    if (stretch->offset > offset) return region_part(part, 0, MIN(size, stretch->offset - offset));
    part = (struct region){part.device, stretch->slab->memory, stretch->address, stretch->size};
    offset -= stretch->offset;
    return region_part(part, offset, MIN(size, stretch->size - offset));
}

// Goes through a range part by part.
struct walk {
    const struct tiered_buffer *self;
    size_t offset;
    size_t size;
    size_t done; // before `part`
    struct region part;
};

static struct walk walk_over(const struct ggml_tensor *tensor, size_t offset, size_t size) {
    if (!size) return (struct walk){0};
    return (struct walk){.self = tensor->buffer->context, .offset = offset_of(tensor) + offset, .size = size};
}

static bool walk_on(struct walk *walk) {
    walk->done += walk->part.size;
    if (walk->done == walk->size) return false;
    walk->part = first_part(walk->self, walk->offset + walk->done, walk->size - walk->done);
    return true;
}

static void prepare_to_change(struct tiers *tiers, const uint8_t *address, size_t size) {
    engine_expose(tiers->engine, address, size);
    banks_forget(tiers, address, size);
}

static void buffer_write(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data,
                         size_t offset, size_t size) {
    struct tiered_buffer *self = buffer->context;
    for (struct walk walk = walk_over(tensor, offset, size); walk_on(&walk);) {
        struct region part = walk.part;
        if (part.buffer) {
            region_write_rows(part, (const uint8_t *)data + walk.done, part.size, 1, 0);
        } else {
            prepare_to_change(self->tiers, part.address, part.size);
            memcpy(part.address, (const uint8_t *)data + walk.done, part.size);
        }
    }
}

static void buffer_read(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                        size_t offset, size_t size) {
    struct tiered_buffer *self = buffer->context;
    for (struct walk walk = walk_over(tensor, offset, size); walk_on(&walk);) {
        struct region part = walk.part;
        if (part.buffer) {
            region_read_rows(part, (uint8_t *)data + walk.done, part.size, 1, 0);
        } else {
            engine_read(self->tiers->engine, part.address, part.size, (uint8_t *)data + walk.done);
        }
    }
}

static void fill(struct tiered_buffer *self, size_t offset, size_t size, uint8_t value) {
    for (struct walk walk = {.self = self, .offset = offset, .size = size}; walk_on(&walk);) {
        struct region part = walk.part;
        if (part.buffer) {
            region_fill(part, value);
            continue;
        }
        prepare_to_change(self->tiers, part.address, part.size);
        if (value) {
            memset(part.address, value, part.size);
        } else {
            host_pages_clear(part.address, part.size);
        }
    }
}

static void buffer_fill(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, uint8_t value,
                        size_t offset, size_t size) {
    fill(buffer->context, offset_of(tensor) + offset, size, value);
}

static void buffer_clear(ggml_backend_buffer_t buffer, uint8_t value) {
    fill(buffer->context, 0, buffer->size, value);
}

static void *buffer_base(ggml_backend_buffer_t buffer) {
    return ((struct tiered_buffer *)buffer->context)->pages;
}

static void slab_free(struct slab *slab) {
    struct tiered_buffer *self = slab->owner->context;
    size_t kept = 0;
    for (size_t i = 0; i < self->stretch_count; i++) {
        if (self->stretches[i].slab != slab) self->stretches[kept++] = self->stretches[i];
    }
    self->stretch_count = kept;
    struct slab **place = &self->tiers->slabs;
    while (*place != slab) place = &(*place)->next;
    *place = slab->next;
    vram_release(&self->tiers->vram, VRAM_NEEDED, slab->memory, slab->size);
    self->tiers->generation++;
    free(slab);
}

static void for_each_slab(struct tiers *tiers, ggml_backend_buffer_t owner, void (*dispose)(struct slab *)) {
    for (struct slab *slab = tiers->slabs, *next; slab; slab = next) {
        next = slab->next;
        if (slab->owner == owner) dispose(slab);
    }
}

static void buffer_release(ggml_backend_buffer_t buffer) {
    struct tiered_buffer *self = buffer->context;
    tiers_log_counts(self->tiers);
    banks_forget(self->tiers, self->pages, buffer->size);
    for_each_slab(self->tiers, buffer, slab_free);
    free(self->stretches);
    free(self);
}

static const char *type_name(ggml_backend_buffer_type_t type) {
    (void)type;
    return "tiered";
}

ggml_backend_buffer_t tiered_buffer_new(struct tiers *tiers, uint8_t *pages, size_t size) {
    static struct ggml_backend_buffer_type type = {.methods.name = type_name};
    static const struct buffer_methods methods = {.release = buffer_release,
                                                  .base = buffer_base,
                                                  .fill = buffer_fill,
                                                  .write = buffer_write,
                                                  .read = buffer_read,
                                                  .clear = buffer_clear};
    struct tiered_buffer *self = alloc_zeroed(1, sizeof *self);
    *self = (struct tiered_buffer){.tiers = tiers, .pages = pages};
    return ggml_backend_buffer_init(&type, methods, self, size);
}

static struct slab *slab_new(ggml_backend_buffer_t owner, size_t size, enum slab_rank rank) {
    struct tiers *tiers = ((struct tiered_buffer *)owner->context)->tiers;
    ggml_backend_buffer_t memory = vram_allocate(&tiers->vram, VRAM_NEEDED, size);
    if (!memory) return NULL;
    ggml_backend_buffer_set_usage(memory, owner->usage);
    struct slab *slab = alloc_zeroed(1, sizeof *slab);
    *slab = (struct slab){tiers->slabs, owner, memory, size, rank};
    tiers->slabs = slab;
    tiers->generation++;
    return slab;
}

static struct region region_of(const struct tiered_buffer *self, const struct stretch *stretch) {
    return (struct region){self->tiers->device, stretch->slab->memory, stretch->address, stretch->size};
}

// The slab is zeroed, and so is most of a new cache or compute buffer.
static void upload(struct region region, const uint8_t *bytes) {
    for (size_t at = 0; at < region.size; at += PIECE_BYTES) {
        size_t size = MIN(region.size - at, PIECE_BYTES);
        if (bytes[at] || memcmp(bytes + at, bytes + at + 1, size - 1) != 0)
            region_write_rows(region_part(region, at, size), bytes + at, size, 1, 0);
    }
}

static void lift(struct tiered_buffer *self, struct stretch stretch) {
    uint8_t *bytes = self->pages + stretch.offset;
    prepare_to_change(self->tiers, bytes, stretch.size);
    upload(region_of(self, &stretch), bytes);
    host_pages_clear(bytes, stretch.size);
    size_t index = first_after(self, stretch.offset);
    self->stretches = alloc_resized(self->stretches, (self->stretch_count + 1) * sizeof stretch);
    memmove(self->stretches + index + 1, self->stretches + index,
            (self->stretch_count++ - index) * sizeof stretch);
    self->stretches[index] = stretch;
}

void slab_evict(struct slab *slab) {
    struct tiered_buffer *self = slab->owner->context;
    for (const struct stretch *stretch = self->stretches; stretch < self->stretches + self->stretch_count;
         stretch++) {
        if (stretch->slab != slab) continue;
        engine_forget(self->tiers->engine, self->pages + stretch->offset, stretch->size);
        region_read_rows(region_of(self, stretch), self->pages + stretch->offset, stretch->size, 1, 0);
    }
    slab_free(slab);
}

bool tiered_buffer_lift(ggml_backend_buffer_t buffer) {
    struct tiered_buffer *self = buffer->context;
    for_each_slab(self->tiers, buffer, slab_evict);
    struct slab *slab = slab_new(buffer, buffer->size, SLAB_RESULTS);
    if (slab)
        lift(self, (struct stretch){0, buffer->size, buffer->size, slab,
                                    ggml_backend_buffer_get_base(slab->memory)});
    return slab;
}

size_t tiered_tensor_room(const struct device *device, const struct ggml_tensor *tensor) {
    return GGML_PAD(ggml_backend_buft_get_alloc_size(device->buffer_type, tensor),
                    device->description->alignment);
}

bool tiered_tensors_lift(const struct ggml_tensor *const *tensors, size_t count, enum slab_rank rank) {
    struct tiered_buffer *self = tensors[0]->buffer->context;
    size_t size = 0;
    for (size_t i = 0; i < count; i++) size += tiered_tensor_room(self->tiers->device, tensors[i]);
    struct slab *slab = slab_new(tensors[0]->buffer, size, rank);
    if (!slab) return false;
    uint8_t *address = ggml_backend_buffer_get_base(slab->memory);
    for (size_t i = 0; i < count; i++) {
        size_t room = tiered_tensor_room(self->tiers->device, tensors[i]);
        lift(self, (struct stretch){offset_of(tensors[i]), ggml_nbytes(tensors[i]), room, slab, address});
        address += room;
    }
    return true;
}

bool tiered_buffer_is_lifted(ggml_backend_buffer_t buffer) {
    const struct tiered_buffer *self = buffer->context;
    return self->stretch_count && self->stretches[0].slab->rank == SLAB_RESULTS;
}

bool tiered_tensor_is_in_ram(const struct ggml_tensor *tensor) {
    struct region part = first_part(tensor->buffer->context, offset_of(tensor), ggml_nbytes(tensor));
    return !part.buffer && part.size == ggml_nbytes(tensor);
}

bool tiered_tensor_locate(const struct ggml_tensor *tensor, struct ggml_tensor *twin) {
    const struct tiered_buffer *self = tensor->buffer->context;
    size_t size = ggml_nbytes(tensor);
    struct region part = first_part(self, offset_of(tensor), size);
    if (!part.buffer || part.size != size) return false;
    const struct stretch *stretch = &self->stretches[first_after(self, offset_of(tensor))];
    size_t room = ggml_backend_buft_get_alloc_size(self->tiers->device->buffer_type, tensor);
    bool is_padded = !tensor->view_src && room > size && stretch->slab->rank != SLAB_RESULTS;
    if (is_padded && (size != stretch->size || room > stretch->room)) return false;
    twin->buffer = part.buffer;
    twin->data = part.address;
    return true;
}

void tiered_tensor_fetch(const struct ggml_tensor *tensor) {
    for (struct walk walk = walk_over(tensor, 0, ggml_nbytes(tensor)); walk_on(&walk);) {
        struct region part = walk.part;
        if (!part.buffer) continue;
        engine_expose(walk.self->tiers->engine, (uint8_t *)tensor->data + walk.done, part.size);
        region_read_rows(part, (uint8_t *)tensor->data + walk.done, part.size, 1, 0);
    }
}

void tiered_tensor_commit(const struct ggml_tensor *tensor) {
    for (struct walk walk = walk_over(tensor, 0, ggml_nbytes(tensor)); walk_on(&walk);) {
        struct region part = walk.part;
        if (part.buffer) region_write_rows(part, (uint8_t *)tensor->data + walk.done, part.size, 1, 0);
    }
}
