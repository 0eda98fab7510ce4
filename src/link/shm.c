#include "link/shm.h"

#include "base/descriptor.h"
#include "link/local.h"
#include "link/socket.h"

#include <errno.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define RING_BYTES MIB

// A reader can start on one piece while the next is being copied.
#define PIECE_BYTES (128 * KIB)

// A sleeper sets its flag and then looks at the counters; the other end moves a counter and then looks at the
// flag. With sequentially consistent atomics, one of them sees the other.
struct ring {
    alignas(128) atomic_uint written;
    alignas(128) atomic_uint consumed;
    alignas(128) atomic_bool reader_sleeps;
    atomic_bool writer_sleeps;
    alignas(128) uint8_t bytes[RING_BYTES];
};

struct shm_link {
    struct link link;
    struct link *bell;
    bool peer_gone;
    struct ring *rings;
    struct ring *incoming;
    struct ring *outgoing;
};

// The other end can write anything into the counters, so no size is taken on trust.
static size_t ring_used(struct ring *ring) {
    size_t used = ring->written - ring->consumed;
    return MIN(used, RING_BYTES);
}

static void ring_bell(struct shm_link *self, atomic_bool *sleeps) {
    if (!*sleeps || !atomic_exchange(sleeps, false)) return;
    size_t count = 0;
    struct error ignored;
    self->bell->methods->write(self->bell, "", 1, &count, &ignored);
}

static status shm_read(struct link *link, void *bytes, size_t capacity, size_t *count, struct error *error) {
    struct shm_link *self = (struct shm_link *)link;
    struct ring *ring = self->incoming;
    size_t start = ring->consumed % RING_BYTES;
    size_t used = ring_used(ring);
    *count = MIN(MIN(capacity, used), RING_BYTES - start);
    if (!*count) return self->peer_gone ? FAIL(error, STATUS_CLOSED, "the connection closed") : STATUS_OK;
    memcpy(bytes, ring->bytes + start, *count);
    ring->consumed += (unsigned)*count;
    ring_bell(self, &ring->writer_sleeps);
    return STATUS_OK;
}

static status shm_write(struct link *link, const void *bytes, size_t size, size_t *count,
                        struct error *error) {
    struct shm_link *self = (struct shm_link *)link;
    struct ring *ring = self->outgoing;
    size_t start = ring->written % RING_BYTES;
    size_t room = RING_BYTES - ring_used(ring);
    *count = MIN(MIN(size, room), MIN(PIECE_BYTES, RING_BYTES - start));
    if (self->peer_gone) return FAIL(error, STATUS_CLOSED, "the connection closed");
    if (!*count) return STATUS_OK;
    memcpy(ring->bytes + start, bytes, *count);
    ring->written += (unsigned)*count;
    ring_bell(self, &ring->reader_sleeps);
    return STATUS_OK;
}

static bool shm_arm(struct link *link, short events, struct pollfd *watch) {
    struct shm_link *self = (struct shm_link *)link;
    char rings[64];
    size_t count = 0;
    struct error ignored;
    if (self->bell->methods->read(self->bell, rings, sizeof rings, &count, &ignored) != STATUS_OK) {
        self->peer_gone = true;
    }
    self->bell->methods->arm(self->bell, POLLIN, watch);
    if (events & POLLIN) self->incoming->reader_sleeps = true;
    if (events & POLLOUT) self->outgoing->writer_sleeps = true;
    return self->peer_gone || (events & POLLIN && ring_used(self->incoming)) ||
           (events & POLLOUT && ring_used(self->outgoing) < RING_BYTES);
}

static void shm_close(struct link *link) {
    struct shm_link *self = (struct shm_link *)link;
    link_close(self->bell);
    munmap(self->rings, 2 * sizeof *self->rings);
    free(self);
}

static status shm_link_open(int socket, int memory, int side, struct link **link, struct error *error) {
    static const struct link_methods methods = {shm_read, shm_write, shm_arm, shm_close, NULL};
    struct stat file;
    if (fstat(memory, &file) || (size_t)file.st_size < 2 * sizeof(struct ring)) { // macOS rounds it up
        return FAIL(error, STATUS_INVALID, "the shared memory has the wrong size");
    }
    struct ring *rings = mmap(NULL, 2 * sizeof *rings, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (rings == MAP_FAILED)
        return FAIL(error, STATUS_SYSTEM, "cannot map shared memory: %s", strerror(errno));
    struct shm_link *self = alloc_zeroed(1, sizeof *self);
    *self = (struct shm_link){.link = {.methods = &methods, .name = "shared memory", .is_local = true},
                              .rings = rings,
                              .incoming = &rings[side],
                              .outgoing = &rings[!side]};
    status result = socket_link_open(socket, &self->bell, error);
    if (result == STATUS_OK) {
        *link = &self->link;
    } else {
        shm_close(&self->link);
    }
    return result;
}

status shm_link_offer(int socket, struct link **link, struct error *error) {
    int memory = -1;
    TRY(local_memory_create(2 * sizeof(struct ring), &memory, error));
    status result = descriptor_send(socket, "", 1, memory)
                        ? shm_link_open(socket, memory, 0, link, error)
                        : FAIL(error, STATUS_CLOSED, "the connection closed");
    descriptor_close(&memory);
    return result;
}

status shm_link_take(int socket, int64_t deadline_ns, struct link **link, struct error *error) {
    char byte = 0;
    int memory = -1;
    if (!descriptor_wait(socket, POLLIN, deadline_ns) || !descriptor_receive(socket, &byte, 1, &memory) ||
        memory < 0) {
        return FAIL(error, STATUS_CLOSED, "no shared memory was offered");
    }
    status result = shm_link_open(socket, memory, 1, link, error);
    descriptor_close(&memory);
    return result;
}
