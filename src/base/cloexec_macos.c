#include "base/cloexec.h"

#include "base/descriptor.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static int marked(int socket) {
    if (socket < 0) return socket;
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    setsockopt(socket, SOL_SOCKET, SO_NOSIGPIPE, &(int){1}, sizeof(int));
    return socket;
}

int cloexec_socket(int family) {
    int made = marked(socket(family, SOCK_STREAM, 0));
    if (made >= 0) descriptor_set_nonblocking(made);
    return made;
}

int cloexec_accept(int listener) {
    return marked(accept(listener, NULL, NULL));
}

int cloexec_socketpair(int pair[2]) {
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair)) return -1;
    marked(pair[0]);
    marked(pair[1]);
    return 0;
}

ssize_t cloexec_receive(int socket, struct msghdr *message) {
    ssize_t received = recvmsg(socket, message, MSG_WAITALL);
    const struct cmsghdr *control = received > 0 ? CMSG_FIRSTHDR(message) : NULL;
    if (control && control->cmsg_type == SCM_RIGHTS) {
        int passed = -1;
        memcpy(&passed, CMSG_DATA(control), sizeof passed);
        fcntl(passed, F_SETFD, FD_CLOEXEC);
    }
    return received;
}

// A descriptor is marked only after it is made, so the mark alone cannot be relied on.
short cloexec_spawn_flags(posix_spawn_file_actions_t *actions) {
    posix_spawn_file_actions_addinherit_np(actions, STDERR_FILENO);
    return POSIX_SPAWN_CLOEXEC_DEFAULT;
}
