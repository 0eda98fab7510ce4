// RDMA over Thunderbolt 5, on macOS 26.2 and later. Written from Apple's TN3205, and never run on a Mac.
#pragma once

#include "link/rdma/rules.h"

#define APPLE_VERBS_LIBRARY "/usr/lib/librdma.dylib"
#define APPLE_INSTALL_ADVICE "RDMA needs macOS 26.2 or later"
#define APPLE_ENABLE_ADVICE "run `rdma_ctl enable` in Recovery"
#define APPLE_ADDRESS_ADVICE "give its interface an IPv4 address, and switch Thunderbolt Bridge off"

// Regions start and end on this boundary.
#define APPLE_PAGE_BYTES 16384

extern const struct fabric_rules apple_rules;

// By its name: `rdma_enN` belongs to the interface `enN`.
bool apple_is_thunderbolt(const char *device);
