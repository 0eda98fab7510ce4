#include "link/rdma/apple.h"

#include "base/clock.h"

#include <infiniband/verbs.h>
#include <string.h>

// A send and the receive that takes it must span the same number of Thunderbolt's frames. With slots of one
// frame any send matches any receive, nothing is padded, and a queue's depth counts slots.
#define THUNDERBOLT_FRAME_BYTES 4096

const struct fabric_rules apple_rules = {
    .name = "Thunderbolt",
    .slot_bytes = THUNDERBOLT_FRAME_BYTES,
    .slot_count = 256,
    .patience_ns = 2 * SECOND_NS,
    .spare_access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    .outlives_process = true,
    .silence_advice = "join the two machines directly, and give each cable a subnet of its own",
    .shortage_advice = "end other users of RDMA, or restart the Mac to get back what crashes have used up",
};

bool apple_is_thunderbolt(const char *device) {
    return strncmp(device, "rdma_en", strlen("rdma_en")) == 0;
}
