#include "worker/remains.h"

#include "worker/experts/buffers.h"

#include <sys/mman.h>

// The most RAM that saving holds at a time.
#define HELD_BYTES (32 * MIB)

bool remains_open(struct device *device, uint64_t buffer, struct remains *remains) {
    ggml_backend_buffer_t memory = device->table.buffers[buffer];
    bool is_in_ram = device_keeps_ram(device);
    device->holdings[buffer].has_heir = is_in_ram;
    *remains = (struct remains){.pages = is_in_ram ? ggml_backend_buffer_get_base(memory)
                                                   : host_pages_map_huge(memory->size),
                                .size = memory->size,
                                .engine = device_engine(device)};
    return remains->pages;
}

void remains_save(struct device *device, uint64_t buffer, struct remains *remains, struct extent rows) {
    if (device->description->is_cpu) return;
    ggml_backend_buffer_t memory = device->table.buffers[buffer];
    struct region region = {device, memory, (uint8_t *)ggml_backend_buffer_get_base(memory) + rows.offset,
                            extent_span(rows)};
    if (device->tiers) {
        struct ggml_tensor bytes = region_tensor(region);
        tiered_tensor_fetch(&bytes);
    } else {
        region_read_rows(region, remains->pages + rows.offset, region.size, 1, 0);
    }
    remains->saved_bytes += region.size;
    if (remains->saved_bytes >= HELD_BYTES) remains_give_up(remains);
}

void remains_give_up(struct remains *remains) {
    madvise(remains->pages, remains->size, MADV_FREE);
    remains->saved_bytes = 0;
}

void remains_read(const struct remains *remains, struct extent rows, uint8_t *bytes) {
    host_rows_read(remains->engine, remains->pages, rows, bytes);
}

void remains_close(const struct remains *remains) {
    host_pages_unmap(remains->engine, remains->pages, remains->size);
}
