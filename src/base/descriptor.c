#include "base/descriptor.h"

#include "base/clock.h"
#include "base/cloexec.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

union one_descriptor {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

void descriptor_set_nonblocking(int descriptor) {
    fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK);
}

void descriptor_close(int *descriptor) {
    if (*descriptor >= 0) close(*descriptor);
    *descriptor = -1;
}

status descriptor_pair(int pair[2], struct error *error) {
    if (cloexec_socketpair(pair) == 0) return STATUS_OK;
    return FAIL(error, STATUS_SYSTEM, "cannot make a socket pair: %s", strerror(errno));
}

bool descriptor_wait(int descriptor, short events, int64_t deadline_ns) {
    struct pollfd watched = {.fd = descriptor, .events = events};
    int ready = 0;
    do {
        ready = poll(&watched, 1, clock_timeout_ms(deadline_ns));
    } while (ready < 0 && errno == EINTR);
    return ready > 0;
}

bool descriptor_send(int socket, const void *bytes, size_t size, int passed) {
    union one_descriptor control = {0};
    struct iovec piece = {(void *)bytes, size};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
    if (passed >= 0) {
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(sizeof passed);
        memcpy(CMSG_DATA(&control.header), &passed, sizeof passed);
    }
    ssize_t sent = 0;
    do {
        sent = sendmsg(socket, &message, MSG_NOSIGNAL);
    } while (sent < 0 && errno == EINTR);
    return sent == (ssize_t)size;
}

bool descriptor_receive(int socket, void *bytes, size_t size, int *passed) {
    union one_descriptor control = {0};
    struct iovec piece = {bytes, size};
    // Room for exactly one descriptor: the kernel closes any beyond it.
    struct msghdr message = {.msg_iov = &piece,
                             .msg_iovlen = 1,
                             .msg_control = passed ? &control : NULL,
                             .msg_controllen = passed ? CMSG_LEN(sizeof(int)) : 0};
    ssize_t received = 0;
    do {
        received = cloexec_receive(socket, &message);
    } while (received < 0 && errno == EINTR);
    bool whole = received == (ssize_t)size;
    if (passed) {
        *passed = -1;
        if (received > 0 && message.msg_controllen && control.header.cmsg_type == SCM_RIGHTS) {
            memcpy(passed, CMSG_DATA(&control.header), sizeof *passed);
        }
        if (!whole) descriptor_close(passed);
    }
    return whole;
}

static bool move_all(int file, char *bytes, size_t size, uint64_t offset, bool writing) {
    for (size_t done = 0; done < size;) {
        off_t at = (off_t)(offset + done);
        ssize_t count = writing ? pwrite(file, bytes + done, size - done, at)
                                : pread(file, bytes + done, size - done, at);
        if (count == 0) errno = EIO;
        if (count <= 0 && errno != EINTR) return false;
        if (count > 0) done += (size_t)count;
    }
    return true;
}

bool descriptor_read_at(int file, void *bytes, size_t size, uint64_t offset) {
    return move_all(file, bytes, size, offset, false);
}

bool descriptor_write_at(int file, const void *bytes, size_t size, uint64_t offset) {
    return move_all(file, (char *)bytes, size, offset, true);
}
