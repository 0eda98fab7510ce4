#include "link/local.h"

#include "base/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// An abstract name: it leaves no file behind.
static socklen_t local_address(const char *name, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "caravan-%s", name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1));
}

static int local_socket(void) {
    return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

status local_listen(const char *name, int *socket, struct error *error) {
    struct sockaddr_un address;
    socklen_t size = local_address(name, &address);
    *socket = local_socket();
    if (*socket >= 0 && !bind(*socket, (struct sockaddr *)&address, size) && !listen(*socket, SOMAXCONN)) {
        return STATUS_OK;
    }
    error_format(error, "cannot listen on a local socket: %s", strerror(errno));
    descriptor_close(socket);
    return STATUS_SYSTEM;
}

status local_connect(const char *name, int *socket, struct error *error) {
    struct sockaddr_un address;
    socklen_t size = local_address(name, &address);
    *socket = local_socket();
    bool connected = *socket >= 0 && !connect(*socket, (struct sockaddr *)&address, size);
    if (connected && local_peer_is_same_user(*socket)) return STATUS_OK;
    descriptor_close(socket);
    return FAIL(error, STATUS_UNSUPPORTED,
                connected ? "it runs as another user" : "it is not on this machine");
}

bool local_peer_is_same_user(int socket) {
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

status local_memory_create(size_t size, int *memory, struct error *error) {
    *memory = memfd_create("caravan-link", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*memory >= 0 && !ftruncate(*memory, (off_t)size) && !fcntl(*memory, F_ADD_SEALS, F_SEAL_SHRINK)) {
        return STATUS_OK;
    }
    error_format(error, "cannot make shared memory: %s", strerror(errno));
    descriptor_close(memory);
    return STATUS_SYSTEM;
}
