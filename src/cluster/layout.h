// Where the files that `caravan` launches programs with are.
#pragma once

#include "base/status.h"

#include <limits.h>

#define PRELOAD_NAME "libcaravan-preload.so"

struct layout {
    char libraries[PATH_MAX]; // the folder of the plugin and of PRELOAD_NAME
    char plugin[PATH_MAX];
    char preload[PATH_MAX];
    char programs[PATH_MAX]; // the folder of llama.cpp's programs
};

MUST_CHECK status layout_find(struct layout *layout, struct error *error);
