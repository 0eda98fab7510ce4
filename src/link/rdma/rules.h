// What differs between kinds of fabric.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct fabric_rules {
    const char *name;
    bool is_reliable; // RC queue pairs, which can also READ; otherwise UC
    size_t slot_bytes;
    uint32_t slot_count;
    int64_t patience_ns;   // how long a frame that is known to have been sent may take
    int spare_access;      // flags to add if a region is refused without them
    bool outlives_process; // its resources stay used up unless they are released
    const char *silence_advice;
    const char *shortage_advice;
};
