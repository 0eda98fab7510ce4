#include "link/rdma/verbs.h"

#include "base/alloc.h"
#include "link/rdma/apple.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#ifdef __APPLE__
#define SYSTEM_LIBRARY APPLE_VERBS_LIBRARY
#define INSTALL_ADVICE APPLE_INSTALL_ADVICE
#else
#define SYSTEM_LIBRARY "libibverbs.so.1"
#define INSTALL_ADVICE "install rdma-core"
#endif

struct verbs verbs;

static struct error obstacle;

static void load(void) {
    const char *path = getenv("CARAVAN_VERBS_LIBRARY");
    if (!path || !*path) path = SYSTEM_LIBRARY;
    // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the user chooses it, as with LD_PRELOAD
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        error_format(&obstacle, "%s cannot be loaded; " INSTALL_ADVICE, path);
        return;
    }
    const char *missing = NULL;
#define FIND(name) verbs.name = (__typeof__(verbs.name))dlsym(library, "ibv_" #name)
#define REQUIRE(name)                                                                                        \
    if (!(FIND(name))) missing = #name;
    FIND(reg_mr_iova);
    EVENT_VERBS(REQUIRE)
    if (missing) verbs.create_comp_channel = NULL;
    missing = NULL;
    VERBS(REQUIRE)
    REQUIRE(query_port)
    if (missing) error_format(&obstacle, "%s lacks ibv_%s; " INSTALL_ADVICE, path, missing);
}

status verbs_load(struct error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return *obstacle.text ? FAIL(error, STATUS_UNSUPPORTED, "%s", obstacle.text) : STATUS_OK;
}

status verbs_failure(const char *action, int failure, struct error *error) {
    struct rlimit limit;
    if ((failure == ENOMEM || failure == EPERM) && !getrlimit(RLIMIT_MEMLOCK, &limit) &&
        limit.rlim_cur != RLIM_INFINITY) {
        return FAIL(error, STATUS_NO_MEMORY,
                    "cannot %s within RLIMIT_MEMLOCK, %zu KiB; raise it with `ulimit -l` or LimitMEMLOCK=",
                    action, (size_t)limit.rlim_cur / KIB);
    }
    return FAIL(error, STATUS_SYSTEM, "cannot %s (%s)", action, strerror(failure));
}
