#include "client/sums.h"

#include "client/backend.h"
#include "client/heads.h"
#include "client/routes.h"
#include "client/stream.h"

#include <stdlib.h>

struct group {
    size_t count;
    struct remote_device *devices[MAX_DEVICES];
    uint32_t rank_mask;
    enum wire_type wire_type;
    ggml_backend_t backends[MAX_DEVICES]; // ggml frees them after the group
    struct head *head;
};

void *sums_open(ggml_backend_t *backends, size_t count) {
    struct group group = {.count = count, .wire_type = WIRE_EXACT};
    for (size_t i = 0; i < count; i++) {
        struct remote_device *device = backend_device(backends[i]);
        if (!device || group.rank_mask >> device->rank & 1) return NULL;
        group.devices[i] = device;
        group.backends[i] = backends[i];
        group.rank_mask |= 1u << device->rank;
        if (device->remote != group.devices[0]->remote) group.wire_type = cluster.wire_type;
    }
    group.head = head_open(group.rank_mask);
    for (size_t i = 0; i < count; i++) backend_share_head(backends[i], group.head);
    struct group *kept = alloc_zeroed(1, sizeof *kept);
    *kept = group;
    return kept;
}

void sums_close(void *context) {
    struct group *group = context;
    for (size_t i = 0; i < group->count; i++) backend_share_head(group->backends[i], NULL);
    head_close(group->head);
    free(group);
}

bool sums_add_up(void *context, struct ggml_tensor **tensors) {
    const struct group *group = context;
    size_t size = ggml_nbytes(tensors[0]);
    for (size_t i = 0; i < group->count; i++) {
        const struct ggml_tensor *tensor = tensors[i];
        if (ggml_nbytes(tensor) != size) return false;
        if (size && (tensor->type != GGML_TYPE_F32 || !ggml_is_contiguous(tensor) ||
                     device_of(tensor) != group->devices[i])) {
            return false;
        }
    }
    if (!size || group->count < 2) return true;
    cluster_lock();
    routes_ensure(group->rank_mask);
    for (size_t i = 0; i < group->count; i++) {
        bool contributes = tensors[i]->flags & GGML_TENSOR_FLAG_COMPUTE;
        stream_send(group->devices[i],
                    (struct message){.type = MESSAGE_SUM,
                                     .sum = {location_of(tensors[i], 0), size, group->rank_mask,
                                             group->wire_type, contributes}});
    }
    cluster_unlock();
    return true;
}
