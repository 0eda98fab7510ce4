// The client's view of its workers. There is one per process, and it lasts as long as the process.
//
// Two locks. `order` is held while commands are queued, so that all streams follow one global order, and it
// guards everything not marked otherwise. The hub's lock, taken second, guards what arriving messages touch.
// Nobody holds `order` while waiting for tensor data.
#pragma once

#include "base/ggml_abi.h"
#include "client/answers.h"
#include "client/graph_cache.h"
#include "client/uploads.h"
#include "link/address.h"
#include "link/handshake.h"
#include "link/hub.h"
#include "wire/narrowing.h"
#include "wire/shadows.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

struct handle_set {
    uint64_t words[MAX_BUFFERS / 64];
};

static inline bool handle_set_has(const struct handle_set *set, uint64_t handle) {
    return set->words[handle / 64] >> handle % 64 & 1;
}

static inline void handle_set_put(struct handle_set *set, uint64_t handle, bool member) {
    if (handle_set_has(set, handle) != member) set->words[handle / 64] ^= (uint64_t)1 << handle % 64;
}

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

    struct opening *opening; // the connection that described it, until a session is opened over it
    bool has_session;
    bool is_local; // linked by shared memory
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

    uint64_t allocated_bytes;
    struct handle_set used_handles;
    struct handle_set graphed_handles; // those that a graph has used
    struct flattener flattener;
    struct graph_cache graphs;
    struct answers answers;
    struct shadows shadows;
    struct writer scratch;
    struct uploads uploads;
    _Atomic uint64_t free_bytes; // as last reported
    _Atomic uint64_t total_bytes;

    // Under the hub's lock:
    size_t uncredited_bytes;
    struct pending_reply *first_reply;
    struct pending_reply *next_reply; // the first that has not all arrived
    struct pending_reply *last_reply;
    _Atomic uint64_t requested; // counts of replies, which may be read without the lock
    _Atomic uint64_t received;
};

struct cluster {
    pthread_mutex_t order;
    struct hub *hub;
    struct key key;
    enum transport transport;
    int64_t patience_ns; // with a worker that is silent or out of reach
    enum wire_type wire_type;
    size_t remote_count;
    struct remote *remotes;
    size_t device_count;
    struct remote_device *devices; // by rank
    atomic_bool failed;
};

extern struct cluster cluster;

// Above 0 while this thread holds one of our locks or drives the links. A call that finds it so on entry
// comes from a signal handler.
// Its storage is static, since the kind that a loaded library usually gets is allocated on first use.
#define STATIC_THREAD_LOCAL __attribute__((tls_model("initial-exec"))) _Thread_local
extern STATIC_THREAD_LOCAL volatile sig_atomic_t cluster_depth;

static inline void cluster_lock(void) {
    cluster_depth++;
    pthread_mutex_lock(&cluster.order);
}

static inline void cluster_unlock(void) {
    pthread_mutex_unlock(&cluster.order);
    cluster_depth--;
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
