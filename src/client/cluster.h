// The client's view of its workers. There is one per process, and it lasts as long as the process.
//
// Two locks. `order` is held while commands are queued, so that all streams follow one global order, and it
// guards everything not marked otherwise. The hub's lock, taken second, guards what arriving messages touch.
// Nobody holds `order` while waiting for tensor data.
#pragma once

#include "base/ggml_abi.h"
#include "client/answers.h"
#include "client/graph_cache.h"
#include "client/shadows.h"
#include "link/address.h"
#include "link/handshake.h"
#include "link/hub.h"
#include "wire/narrowing.h"

#include <pthread.h>
#include <stdatomic.h>

// The outcome of one worker's attempt to reach another.
struct dial_report {
    uint32_t attempt;
    bool arrived;
    bool linked;
    char text[128];
};

struct remote {
    struct address address;
    struct address_text name;
    struct description description;
    unsigned first_rank;

    bool has_session;
    struct ticket ticket;
    size_t buffer_count;
    int64_t last_used_ns;
    bool routed[MAX_DEVICES]; // by the other worker's first rank

    // Under the hub's lock:
    struct channel *channel;
    bool answered;
    struct answer answer;
    struct dial_report dials[MAX_DEVICES]; // by the other worker's first rank
    int64_t clock_offset_ns;
};

struct remote_device {
    struct ggml_backend_device device;
    struct ggml_backend_buffer_type buffer_type;
    struct remote *remote;
    const struct device_description *description;
    unsigned rank;
    uint8_t index; // within its worker
    char name[16];
    char long_name[HOST_BYTES + 224];
    char buffer_type_name[HOST_BYTES + 24];

    uint64_t used_handles[MAX_BUFFERS / 64];
    struct flattener flattener;
    struct graph_cache graphs;
    struct answers answers;
    struct shadows shadows;
    struct writer scratch;

    // Under the hub's lock:
    size_t uncredited_bytes;
    struct pending_reply *first_reply;
    struct pending_reply *last_reply;
    _Atomic uint64_t requested; // counts of replies, which may be read without the lock
    _Atomic uint64_t received;
};

struct cluster {
    pthread_mutex_t order;
    struct hub *hub;
    struct key key;
    enum transport transport;
    enum wire_type wire_type;
    size_t remote_count;
    struct remote *remotes;
    size_t device_count;
    struct remote_device *devices; // by rank
    atomic_bool failed;
};

extern struct cluster cluster;

static inline void cluster_lock(void) {
    pthread_mutex_lock(&cluster.order);
}

static inline void cluster_unlock(void) {
    pthread_mutex_unlock(&cluster.order);
}

// A buffer's base is not memory: it spells out the device and the handle, so any tensor's address, even that
// of one with no buffer set, says where it lies. No real address has the marker bit.
#define ADDRESS_MARKER ((uint64_t)1 << 62)
#define ADDRESS_RANK_SHIFT 56
#define ADDRESS_HANDLE_SHIFT 40

_Static_assert(sizeof(void *) == 8, "the client needs 64-bit addresses");

static inline void *address_of_buffer(const struct remote_device *device, uint64_t handle) {
    uint64_t address =
        ADDRESS_MARKER | (uint64_t)device->rank << ADDRESS_RANK_SHIFT | handle << ADDRESS_HANDLE_SHIFT;
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

// NULL if the tensor is not on one of our devices.
static inline struct remote_device *device_of(const struct ggml_tensor *tensor) {
    uint64_t rank = ((uintptr_t)tensor->data ^ ADDRESS_MARKER) >> ADDRESS_RANK_SHIFT;
    return rank < cluster.device_count ? &cluster.devices[rank] : NULL;
}

static inline struct location location_of(const struct ggml_tensor *tensor, size_t offset) {
    uint64_t address = (uintptr_t)tensor->data;
    return (struct location){(address >> ADDRESS_HANDLE_SHIFT) % MAX_BUFFERS,
                             address % MAX_BUFFER_BYTES + offset};
}
