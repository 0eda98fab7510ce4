#include "base/cloexec.h"

#include <stddef.h>

int cloexec_socket(int family) {
    return socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

int cloexec_accept(int listener) {
    return accept4(listener, NULL, NULL, SOCK_CLOEXEC);
}

int cloexec_socketpair(int pair[2]) {
    return socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair);
}

ssize_t cloexec_receive(int socket, struct msghdr *message) {
    return recvmsg(socket, message, MSG_WAITALL | MSG_CMSG_CLOEXEC);
}

// Each descriptor is made and marked in one step.
short cloexec_spawn_flags(posix_spawn_file_actions_t *actions) {
    (void)actions;
    return 0;
}
