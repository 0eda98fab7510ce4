#include "client/mirrors.h"

#include <stdlib.h>
#include <string.h>

static struct mirror *mirrors;

// The run of writes that this thread is in.
static STATIC_THREAD_LOCAL struct {
    const void *data;
    size_t size;
    char name[GGML_MAX_NAME];
    unsigned rank; // of the first
    struct location at;
    uint64_t load_bytes;
} first_write;

static struct mirror *find_at(unsigned rank, struct location at) {
    struct mirror *mirror = mirrors;
    while (mirror && !(mirror->rank_mask >> rank & 1 && mirror->copies[rank].at.buffer == at.buffer &&
                       mirror->copies[rank].at.offset == at.offset))
        mirror = mirror->next;
    return mirror;
}

static void add_copy(struct mirror *mirror, unsigned rank, struct location at, uint64_t load_bytes) {
    mirror->rank_mask |= 1u << rank;
    mirror->copies[rank].at = at;
    mirror->copies[rank].load_bytes = load_bytes;
}

void mirrors_note_write(const struct ggml_tensor *tensor, const void *data) {
    const struct remote_device *device = device_of(tensor);
    struct location at = location_of(tensor, 0);
    if (handle_set_has(&device->graphed_handles, at.buffer)) return; // an input, not weights
    unsigned rank = device->rank;
    size_t size = ggml_nbytes(tensor);
    if (data != first_write.data || size != first_write.size || rank == first_write.rank ||
        strcmp(tensor->name, first_write.name) != 0) {
        first_write.data = data;
        first_write.size = size;
        memcpy(first_write.name, tensor->name, sizeof first_write.name);
        first_write.rank = rank;
        first_write.at = at;
        first_write.load_bytes = device->allocated_bytes - size;
        return;
    }
    struct mirror *mirror = find_at(first_write.rank, first_write.at);
    if (!mirror) {
        mirror = alloc_zeroed(1, sizeof *mirror);
        add_copy(mirror, first_write.rank, first_write.at, first_write.load_bytes);
        mirror->next = mirrors;
        mirrors = mirror;
    }
    if (!(mirror->rank_mask >> rank & 1)) add_copy(mirror, rank, at, device->allocated_bytes - size);
}

void mirrors_forget(const struct remote_device *device, uint64_t handle) {
    for (struct mirror **place = &mirrors; *place;) {
        struct mirror *mirror = *place;
        if (mirror->rank_mask >> device->rank & 1 && mirror->copies[device->rank].at.buffer == handle) {
            *place = mirror->next;
            free(mirror);
        } else {
            place = &mirror->next;
        }
    }
}

const struct mirror *mirrors_find(const struct ggml_tensor *tensor, uint32_t rank_mask) {
    const struct remote_device *device = device_of(tensor);
    const struct mirror *mirror = device ? find_at(device->rank, location_of(tensor, 0)) : NULL;
    return mirror && mirror->rank_mask == rank_mask ? mirror : NULL;
}
