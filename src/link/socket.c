#include "link/socket.h"

#include "base/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

struct socket_link {
    struct link link;
    int socket;
};

static status outcome(ssize_t result, size_t *count, struct error *error) {
    *count = result > 0 ? (size_t)result : 0;
    if (result >= 0 || errno == EAGAIN || errno == EINTR) return STATUS_OK;
    return FAIL(error, STATUS_CLOSED, "the connection broke (%s)", strerror(errno));
}

static status socket_read(struct link *link, void *bytes, size_t capacity, size_t *count,
                          struct error *error) {
    ssize_t received = recv(((struct socket_link *)link)->socket, bytes, capacity, 0);
    TRY(outcome(received, count, error));
    return received ? STATUS_OK : FAIL(error, STATUS_CLOSED, "the connection closed");
}

static status socket_write(struct link *link, const void *bytes, size_t size, size_t *count,
                           struct error *error) {
    return outcome(size ? send(((struct socket_link *)link)->socket, bytes, size, MSG_NOSIGNAL) : 0, count,
                   error);
}

static bool socket_arm(struct link *link, short events, struct pollfd *watch) {
    *watch = (struct pollfd){.fd = ((struct socket_link *)link)->socket, .events = events};
    return false;
}

static void socket_close(struct link *link) {
    descriptor_close(&((struct socket_link *)link)->socket);
    free(link);
}

status socket_link_open(int socket, struct link **link, struct error *error) {
    static const struct link_methods methods = {socket_read, socket_write, socket_arm, socket_close, NULL};
    int copy = fcntl(socket, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return FAIL(error, STATUS_SYSTEM, "cannot copy a descriptor: %s", strerror(errno));
    descriptor_set_nonblocking(copy);
    struct socket_link *self = alloc_zeroed(1, sizeof *self);
    *self = (struct socket_link){{.methods = &methods, .name = "tcp"}, copy};
    *link = &self->link;
    return STATUS_OK;
}

bool socket_is_local(int socket) {
    struct sockaddr_storage own = {0};
    socklen_t size = sizeof own;
    return getsockname(socket, (struct sockaddr *)&own, &size) == 0 && own.ss_family == AF_UNIX;
}
