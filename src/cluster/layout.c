#include "cluster/layout.h"

#include "base/host.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

status layout_find(struct layout *layout, struct error *error) {
    char path[PATH_MAX];
    if (!realpath(host_own_program(), path)) {
        return FAIL(error, STATUS_SYSTEM, "cannot find caravan's own folder: %s", strerror(errno));
    }
    const char *prefix = dirname(dirname(path));
    snprintf(layout->libraries, PATH_MAX, "%s/lib", prefix);
    snprintf(layout->plugin, PATH_MAX, "%s/lib/libggml-caravan.so", prefix);
    snprintf(layout->preload, PATH_MAX, "%s/lib/" PRELOAD_NAME, prefix);
    // An installation carries the packaged llama.cpp. A build, or a llama.cpp of the user's, stays where it
    // is.
    snprintf(layout->programs, PATH_MAX, "%s/vendor/bin", prefix);
    if (access(layout->programs, F_OK)) snprintf(layout->programs, PATH_MAX, "%s", LLAMA_BIN_DIR);
    return STATUS_OK;
}
