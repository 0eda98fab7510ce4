// The hosts file: workers' addresses, for networks that block multicast.
#pragma once

#include "link/address.h"

#include <limits.h>

#define MAX_HOSTS 64

struct hosts {
    char path[PATH_MAX];
    size_t count;
    struct address addresses[MAX_HOSTS];
};

// A missing file lists nothing.
MUST_CHECK status hosts_read(struct hosts *hosts, struct error *error);
