// One device of a session: its backend and its buffers. Calls need its lock, which its executor holds during
// each command. Every location is checked here.
#pragma once

#include "cpu/engine.h"
#include "wire/description.h"
#include "wire/inflate.h"
#include "wire/piece.h"
#include "worker/budget.h"
#include "worker/indices.h"

struct holding {
    uint64_t leased_bytes; // a backend may round its buffer up
    int64_t allocated_ns;  // by the wall clock
    bool has_heir;         // its RAM outlasts it
};

struct device {
    pthread_mutex_t lock;
    size_t index;
    const struct device_description *description;
    ggml_backend_dev_t handle;
    ggml_backend_buffer_type_t buffer_type;
    struct engine *engine;  // a CPU device has this
    ggml_backend_t backend; // or this, as other devices do
    struct tiers *tiers;    // and a GPU under --vram-budget has this too
    struct buffer_table table;
    struct holding *holdings; // by handle
    struct writer staging;
    struct index_notes index_notes; // unused on a CPU
    bool is_closed;
};

MUST_CHECK status device_open(struct device *device, size_t index, struct error *error);

// Every device that was opened, by index; NULL for the others.
extern struct device *open_devices_by_index[MAX_DEVICES];

// Once its buffers are released, at the session's end: frees what else it has on a GPU. No graph runs
// afterwards.
void device_close(struct device *device);

// Whether its buffers have addresses in RAM, and the engine that works on them, if any.
bool device_keeps_ram(const struct device *device);
struct engine *device_engine(const struct device *device);

// ggml's CPU backend, with the session's thread count; NULL on failure.
ggml_backend_t device_open_cpu_backend(void);

// Starts nodes on the device's backend, without waiting for them.
MUST_CHECK status device_queue_graph(struct device *device, struct ggml_cgraph *graph, struct error *error);
uint64_t device_new_graph_uid(void);

// Zeroed, and not leased; NULL on failure.
ggml_backend_buffer_t device_new_gpu_buffer(const struct device *device, size_t size);

// A refusal is an answer, not a failure. New memory is zeroed.
MUST_CHECK status device_allocate(struct device *device, uint64_t handle, uint64_t size,
                                  struct lease_answer *answer, struct error *error);
MUST_CHECK status device_release(struct device *device, uint64_t handle, struct error *error);
struct lease_answer device_memory(struct device *device);

// Whether the tensor's buffer also holds the padding that the device wants after it.
bool device_has_room(const struct device *device, const struct ggml_tensor *tensor);

// A checked stretch of a device's memory.
struct region {
    struct device *device;
    ggml_backend_buffer_t buffer;
    uint8_t *address; // the host can use it only on a CPU device
    size_t size;
};

MUST_CHECK status device_region(struct device *device, struct location at, uint64_t size,
                                struct region *region, struct error *error);

static inline struct region region_part(struct region region, size_t offset, size_t size) {
    return (struct region){region.device, region.buffer, region.address + offset, size};
}

// ggml moves memory by tensors, so a region passes for one made of bytes.
struct ggml_tensor region_tensor(struct region region);

// Whether `size` bytes of rows fill the region, and the host can write them there directly.
static inline bool region_is_plain(struct region region, size_t size) {
    return region.device->description->is_cpu && region.size == size;
}

// `rows` pieces of `size` bytes, `stride` apart in the region and packed together in the host's memory.
void region_write_rows(struct region region, const void *bytes, size_t size, size_t rows, size_t stride);
void region_read_rows(struct region region, void *bytes, size_t size, size_t rows, size_t stride);
void region_fill(struct region region, uint8_t value);
void region_copy(struct region from, struct region to);

// The region in the host's memory, until the next mapping: itself on a CPU, elsewhere a copy that is filled
// if `load`. region_commit() makes changes to it count.
uint8_t *region_map(struct region region, bool load);
void region_commit(struct region region);

// Reads rows that are known to lie in the buffer. Unlike a region, it leaves the engine's layouts as they
// are.
void device_peek(struct device *device, uint64_t buffer, struct extent rows, uint8_t *bytes);

// Address space that costs nothing until it is touched; NULL on failure. Release it with munmap().
void *host_pages_map(size_t size);
void *host_pages_map_huge(size_t size);

// `engine` may be NULL in these two. The second packs rows together, in the standard layout.
void host_pages_unmap(struct engine *engine, void *pages, size_t size);
void host_rows_read(struct engine *engine, const uint8_t *pages, struct extent rows, uint8_t *bytes);

// Zeroes part of a huge mapping, and gives its pages back.
void host_pages_clear(uint8_t *address, size_t size);
