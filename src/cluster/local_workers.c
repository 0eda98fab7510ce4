#include "cluster/local_workers.h"

#include "base/descriptor.h"
#include "link/key.h"

#include <fcntl.h>

status local_workers_start(struct local_workers *workers, size_t count, const char *const *options,
                           struct members *members, struct error *error) {
    enum { FIXED = 6 };
    const char *arguments[FIXED + MAX_LOCAL_WORKER_OPTIONS + 1] = {
        "caravan", "worker", "-p", "0", "--no-cache", "--internal-lifeline"};
    for (size_t i = 0; i < MAX_LOCAL_WORKER_OPTIONS && options[i]; i++) arguments[FIXED + i] = options[i];
    size_t first = workers->count;
    if (first + count > MAX_DEVICES) return FAIL(error, STATUS_TOO_LARGE, "too many local workers");
    // A key that cannot be read is then reported once.
    struct key key;
    TRY(key_load(&key, error));
    for (; workers->count < first + count; workers->count++) {
        TRY(spawn_self(arguments, true, &workers->children[workers->count], error));
    }
    for (size_t i = first; i < workers->count; i++) {
        struct address address = {.host = "127.0.0.1"};
        if (!descriptor_receive(workers->children[i].sockets[0], &address.port, sizeof address.port, NULL)) {
            return FAIL(error, STATUS_SYSTEM, "a local worker did not start");
        }
        TRY(members_add(members, &address, error));
    }
    return STATUS_OK;
}

void local_workers_bequeath(const struct local_workers *workers) {
    for (size_t i = 0; i < workers->count; i++) fcntl(workers->children[i].sockets[0], F_SETFD, 0);
}

void local_workers_stop(struct local_workers *workers) {
    while (workers->count) child_reap(&workers->children[--workers->count]);
}
