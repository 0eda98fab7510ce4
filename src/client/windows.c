#include "client/windows.h"

#include "base/log.h"
#include "client/stream.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void windows_begin(struct windows *windows, struct remote_device *device) {
    hub_lock(cluster.hub);
    const struct channel *channel = device->remote->channel;
    *windows =
        (struct windows){.device = device, .lanes = channel ? lanes_retain(channel->link->lanes) : NULL};
    hub_unlock(cluster.hub);
}

static void free_memory(const struct open_window *open) {
    if (open->mapping) munmap(open->mapping, open->mapping_bytes);
    free(open->gathered);
}

static void close_oldest(struct windows *windows) {
    const struct open_window *open = &windows->open[windows->closed_count++ % OPEN_WINDOWS];
    stream_await(windows->device, open->ticket);
    lanes_withdraw(windows->lanes, open->window);
    free_memory(open);
}

static void close_all(struct windows *windows) {
    while (windows->closed_count < windows->opened_count) close_oldest(windows);
}

// The mapping is private because older kernels refuse to register a shared one that cannot be written.
static status find_bytes(struct open_window *open, const struct origin *origin, struct extent source,
                         const uint8_t **bytes, struct error *error) {
    if (extent_span(source) != extent_bytes(source)) {
        *bytes = open->gathered = alloc_resized(NULL, extent_bytes(source));
        return origin_read(origin, source, open->gathered, error);
    }
    size_t skipped = source.offset % (size_t)sysconf(_SC_PAGESIZE);
    open->mapping_bytes = skipped + extent_bytes(source);
    uint8_t *mapping = mmap(NULL, open->mapping_bytes, PROT_READ, MAP_PRIVATE, origin->file,
                            (off_t)(source.offset - skipped));
    if (mapping == MAP_FAILED)
        return FAIL(error, STATUS_SYSTEM, "cannot map %s: %s", origin->path, strerror(errno));
    open->mapping = mapping;
    *bytes = mapping + skipped;
    return STATUS_OK;
}

// The windows that are still open may be what leaves no room for this one.
static bool expose(struct windows *windows, const uint8_t *bytes, size_t size, struct window *window) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    struct error error;
    if (lanes_expose(windows->lanes, bytes, size, window, &error) == STATUS_OK) return true;
    close_all(windows);
    if (lanes_expose(windows->lanes, bytes, size, window, &error) == STATUS_OK) return true;
    if (!cluster.failed && !atomic_flag_test_and_set(&warned))
        log_line("some weights are sent, not pulled: %s", error.text);
    return false;
}

status windows_offer(struct windows *windows, const struct piece *piece, const struct origin *origin,
                     const uint8_t *bytes, bool *pulled, struct error *error) {
    *pulled = false;
    if (!windows->lanes) return STATUS_OK;
    if (windows->opened_count - windows->closed_count == OPEN_WINDOWS) close_oldest(windows);
    struct open_window *open = &windows->open[windows->opened_count % OPEN_WINDOWS];
    *open = (struct open_window){0};
    bool is_borrowed = bytes != NULL;
    struct extent target = piece->target;
    status result = is_borrowed ? STATUS_OK : find_bytes(open, origin, piece->source, &bytes, error);
    *pulled = result == STATUS_OK && expose(windows, bytes, extent_bytes(target), &open->window);
    if (!*pulled) {
        free_memory(open);
        return result;
    }
    struct message pull = {
        .type = MESSAGE_PULL,
        .pull = {
            {piece->buffer, target.offset}, target.size, target.count, target.stride, open->window.handle}};
    struct destination answer = destination_of(open->reply, sizeof open->reply);
    answer.window = bytes;
    answer.window_bytes = extent_bytes(target);
    open->ticket = stream_post(windows->device, pull, answer);
    windows->opened_count++;
    if (is_borrowed) close_all(windows);
    return STATUS_OK;
}

void windows_end(struct windows *windows) {
    close_all(windows);
    lanes_release(windows->lanes);
}
