#include "link/local.h"

#include "base/cloexec.h"
#include "base/descriptor.h"

#include <errno.h>
#include <string.h>

status local_listen(const char *name, int *socket, struct error *error) {
    struct sockaddr_un address;
    socklen_t size = local_address(name, &address);
    *socket = cloexec_socket(AF_UNIX);
    if (*socket >= 0 && !bind(*socket, (struct sockaddr *)&address, size) && !listen(*socket, SOMAXCONN)) {
        return STATUS_OK;
    }
    error_format(error, "cannot listen on a local socket: %s", strerror(errno));
    descriptor_close(socket);
    return STATUS_SYSTEM;
}

int local_dial(const char *name) {
    struct sockaddr_un address;
    socklen_t size = local_address(name, &address);
    int socket = cloexec_socket(AF_UNIX);
    if (socket >= 0 && connect(socket, (struct sockaddr *)&address, size)) descriptor_close(&socket);
    return socket;
}

int (*local_dialer)(const char *name) = local_dial;

status local_connect(const char *name, int *socket, struct error *error) {
    *socket = local_dialer(name);
    bool connected = *socket >= 0;
    if (connected && local_peer_is_same_user(*socket)) return STATUS_OK;
    descriptor_close(socket);
    return FAIL(error, STATUS_UNSUPPORTED,
                connected ? "it runs as another user" : "it is not on this machine");
}

status local_memory_create(size_t size, int *memory, struct error *error) {
    if (local_memory_open(size, memory)) return STATUS_OK;
    error_format(error, "cannot make shared memory: %s", strerror(errno));
    descriptor_close(memory);
    return STATUS_SYSTEM;
}
