#include "worker/device.h"

#include "base/clock.h"
#include "base/log.h"
#include "worker/experts/buffers.h"
#include "worker/session.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct device *open_devices_by_index[MAX_DEVICES];

ggml_backend_t device_open_cpu_backend(void) {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    ggml_backend_t backend = ggml_backend_dev_init(cpu, NULL);
    ggml_backend_set_n_threads_t set_threads =
        (ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu),
                                                                        "ggml_backend_set_n_threads");
    if (backend && set_threads) set_threads(backend, session.config.thread_count);
    return backend;
}

status device_open(struct device *device, size_t index, struct error *error) {
    const struct device_description *description = &session.config.devices[index];
    *device = (struct device){.index = index, .description = description};
    pthread_mutex_init(&device->lock, NULL);
    open_devices_by_index[index] = device;
    device->handle = ggml_backend_dev_by_name(description->name);
    if (!device->handle) return FAIL(error, STATUS_SYSTEM, "device %s has gone", description->name);
    device->buffer_type = ggml_backend_dev_buffer_type(device->handle);
    device->table.empty = ggml_backend_buft_alloc_buffer(device->buffer_type, 0);
    if (description->is_cpu && session.config.use_engine) {
        return engine_create(&(struct engine_options){.thread_count = session.config.thread_count},
                             &device->engine, error);
    }
    device->backend =
        description->is_cpu ? device_open_cpu_backend() : ggml_backend_dev_init(device->handle, NULL);
    if (!device->backend) return FAIL(error, STATUS_SYSTEM, "cannot open device %s", description->name);
    bool has_budget = !description->is_cpu && session.config.experts.vram_budget_bytes;
    return has_budget ? tiers_open(device, &device->tiers, error) : STATUS_OK;
}

void device_close(struct device *device) {
    device->is_closed = true;
    if (device->tiers)
        vram_release(&device->tiers->vram, VRAM_NEEDED, device->tiers->gpu_bench,
                     device->tiers->gpu_bench_bytes);
    ggml_backend_free(device->backend);
}

bool device_keeps_ram(const struct device *device) {
    return device->description->is_cpu || device->tiers;
}

struct engine *device_engine(const struct device *device) {
    return device->tiers ? device->tiers->engine : device->engine;
}

uint64_t device_new_graph_uid(void) {
    static _Atomic uint64_t last_uid;
    return ++last_uid;
}

status device_queue_graph(struct device *device, struct ggml_cgraph *graph, struct error *error) {
    enum ggml_status result = ggml_backend_graph_compute_async(device->backend, graph);
    if (result == GGML_STATUS_SUCCESS) return STATUS_OK;
    return FAIL(error, STATUS_SYSTEM, "a graph failed on %s: %s", device->description->name,
                ggml_status_to_string(result));
}

static void *map_pages(void *address, size_t size, bool is_huge) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    void *pages = mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (pages == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    if (is_huge) madvise(pages, size, MADV_HUGEPAGE); // loading a model is otherwise mostly page faults
#endif
    (void)is_huge;
    return pages;
}

void *host_pages_map(size_t size) {
    return map_pages(NULL, size, false);
}

void *host_pages_map_huge(size_t size) {
    return map_pages(NULL, size, true);
}

void host_pages_unmap(struct engine *engine, void *pages, size_t size) {
    if (engine) engine_forget(engine, pages, size);
    munmap(pages, size);
}

void host_rows_read(struct engine *engine, const uint8_t *pages, struct extent rows, uint8_t *bytes) {
    if (rows.stride == rows.size) rows = (struct extent){rows.offset, extent_bytes(rows), 1, 0};
    for (size_t i = 0; i < rows.count; i++) {
        const uint8_t *row = pages + rows.offset + i * rows.stride;
        if (engine) {
            engine_read(engine, row, rows.size, bytes + i * rows.size);
        } else {
            memcpy(bytes + i * rows.size, row, rows.size);
        }
    }
}

void host_pages_clear(uint8_t *address, size_t size) {
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    size_t head = MIN(-(uintptr_t)address % page_bytes, size);
    size_t body = (size - head) / page_bytes * page_bytes;
    if (body && !map_pages(address + head, body, true)) body = 0;
    memset(address, 0, head);
    memset(address + head + body, 0, size - head - body);
}

ggml_backend_buffer_t device_new_gpu_buffer(const struct device *device, size_t size) {
    // A GPU hands out memory as its last user left it.
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(device->buffer_type, size);
    if (buffer) ggml_backend_buffer_clear(buffer, 0);
    return buffer;
}

static ggml_backend_buffer_t new_buffer(struct device *device, size_t size) {
    if (!device_keeps_ram(device)) return device_new_gpu_buffer(device, size);
    void *pages = host_pages_map_huge(size);
    if (!pages) return NULL;
    return device->tiers ? tiered_buffer_new(device->tiers, pages, size)
                         : ggml_backend_cpu_buffer_from_ptr(pages, size);
}

struct lease_answer device_memory(struct device *device) {
    struct lease_answer memory = session_lease(device->index, 0);
    if (device_keeps_ram(device)) return memory;
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    ggml_backend_dev_memory(device->handle, &free_bytes, &total_bytes);
    memory.free_bytes = MIN(memory.free_bytes, free_bytes);
    memory.total_bytes = MIN(memory.total_bytes, total_bytes);
    return memory;
}

status device_allocate(struct device *device, uint64_t handle, uint64_t size, struct lease_answer *answer,
                       struct error *error) {
    struct buffer_table *table = &device->table;
    if (handle == 0 || handle >= MAX_BUFFERS || (handle < table->count && table->buffers[handle]) ||
        size == 0 || size > MAX_BUFFER_BYTES) {
        return FAIL(error, STATUS_INVALID, "cannot make buffer %" PRIu64 " of %" PRIu64 " bytes", handle,
                    size);
    }
    if (handle >= table->count) {
        table->buffers = alloc_resized(table->buffers, 2 * handle * sizeof(ggml_backend_buffer_t));
        device->holdings = alloc_resized(device->holdings, 2 * handle * sizeof *device->holdings);
        while (table->count < 2 * handle) table->buffers[table->count++] = NULL;
    }
    device->holdings[handle] = (struct holding){.leased_bytes = size, .allocated_ns = clock_wall_ns()};
    *answer = session_lease(device->index, (int64_t)size);
    if (answer->granted) table->buffers[handle] = new_buffer(device, size);
    if (table->buffers[handle]) return STATUS_OK;
    if (answer->granted) session_lease(device->index, -(int64_t)size);
    *answer = device_memory(device);
    log_line("refused %s %" PRIu64 " MiB on %s, which has %" PRIu64 " MiB free", session.client_name.text,
             (size + MIB - 1) / MIB, device->description->name, answer->free_bytes / MIB);
    return STATUS_OK;
}

status device_release(struct device *device, uint64_t handle, struct error *error) {
    ggml_backend_buffer_t buffer = NULL;
    TRY(buffer_table_find(&device->table, (struct location){handle, 0}, 0, &buffer, error));
    size_t size = device->holdings[handle].leased_bytes;
    void *base = ggml_backend_buffer_get_base(buffer);
    ggml_backend_buffer_free(buffer);
    if (device_keeps_ram(device) && !device->holdings[handle].has_heir)
        host_pages_unmap(device_engine(device), base, size);
    device->table.buffers[handle] = NULL;
    session_lease(device->index, -(int64_t)size);
    return STATUS_OK;
}

bool device_has_room(const struct device *device, const struct ggml_tensor *tensor) {
    if (ggml_is_empty(tensor)) return true;
    size_t offset = (uintptr_t)tensor->data - (uintptr_t)ggml_backend_buffer_get_base(tensor->buffer);
    return ggml_backend_buft_get_alloc_size(device->buffer_type, tensor) <= tensor->buffer->size - offset;
}

status device_region(struct device *device, struct location at, uint64_t size, struct region *region,
                     struct error *error) {
    *region = (struct region){.device = device, .size = size};
    TRY(buffer_table_find(&device->table, at, size, &region->buffer, error));
    region->address = (uint8_t *)ggml_backend_buffer_get_base(region->buffer) + at.offset;
    if (device->engine) engine_expose(device->engine, region->address, size);
    indices_forget(region);
    return STATUS_OK;
}

struct ggml_tensor region_tensor(struct region region) {
    return (struct ggml_tensor){.type = GGML_TYPE_I8,
                                .buffer = region.buffer,
                                .ne = {(int64_t)region.size, 1, 1, 1},
                                .nb = {1, region.size, region.size, region.size},
                                .data = region.address};
}

void region_write_rows(struct region region, const void *bytes, size_t size, size_t rows, size_t stride) {
    struct ggml_tensor tensor = region_tensor(region);
    ggml_backend_tensor_set_2d(&tensor, bytes, 0, size, rows, stride, size);
}

void region_read_rows(struct region region, void *bytes, size_t size, size_t rows, size_t stride) {
    struct ggml_tensor tensor = region_tensor(region);
    ggml_backend_tensor_get_2d(&tensor, bytes, 0, size, rows, stride, size);
}

void region_fill(struct region region, uint8_t value) {
    struct ggml_tensor tensor = region_tensor(region);
    if (region.size == region.buffer->size) {
        ggml_backend_buffer_clear(region.buffer, value);
    } else {
        ggml_backend_tensor_memset(&tensor, value, 0, region.size);
    }
}

void region_copy(struct region from, struct region to) {
    if (from.device->description->is_cpu) {
        memmove(to.address, from.address, from.size);
        return;
    }
    struct ggml_tensor source = region_tensor(from);
    struct ggml_tensor destination = region_tensor(to);
    ggml_backend_tensor_copy(&source, &destination);
}

uint8_t *region_map(struct region region, bool load) {
    if (region.device->description->is_cpu) return region.address;
    region.device->staging.size = 0;
    uint8_t *copy = write_span(&region.device->staging, region.size);
    if (load) region_read_rows(region, copy, region.size, 1, 0);
    return copy;
}

void region_commit(struct region region) {
    if (!region.device->description->is_cpu)
        region_write_rows(region, region.device->staging.data, region.size, 1, 0);
}

void device_peek(struct device *device, uint64_t buffer, struct extent rows, uint8_t *bytes) {
    ggml_backend_buffer_t memory = device->table.buffers[buffer];
    uint8_t *base = ggml_backend_buffer_get_base(memory);
    if (device->description->is_cpu) {
        host_rows_read(device->engine, base, rows, bytes);
    } else {
        struct region region = {device, memory, base + rows.offset, extent_span(rows)};
        region_read_rows(region, bytes, rows.size, rows.count, rows.stride);
    }
}
