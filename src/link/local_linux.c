#include "link/local.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// An abstract name: it leaves no file behind, and is visible within one network namespace only.
socklen_t local_address(const char *name, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "caravan-%s", name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1));
}

bool local_peer_is_same_user(int socket) {
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

bool local_memory_open(size_t size, int *memory) {
    *memory = memfd_create("caravan-link", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    return *memory >= 0 && !ftruncate(*memory, (off_t)size) && !fcntl(*memory, F_ADD_SEALS, F_SEAL_SHRINK);
}
