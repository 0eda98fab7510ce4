// Preloaded into a worker, to make the disk under its weight store misbehave:
//   FAULTY_DISK_READ_MS, FAULTY_DISK_WRITE_MS   each read or write of tensor data takes this much longer
//   FAULTY_DISK_GATE                            writes of tensor data wait while this file exists
//   FAULTY_DISK_FATAL_WRITE                     the process is killed halfway through that write, counted
//   from 1
#include "store/entry.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

static long setting(const char *name) {
    const char *value = getenv(name);
    return value ? strtol(value, NULL, 10) : 0;
}

static bool is_tensor_data(int file, off_t offset) {
    char link[64];
    char path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return offset >= ENTRY_HEADER_BYTES && readlink(link, path, sizeof path - 1) > 0 &&
           strstr(path, "/weights-v");
}

EXPORTED ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset) {
    if (is_tensor_data(fd, offset)) usleep((useconds_t)(1000 * setting("FAULTY_DISK_READ_MS")));
    return syscall(SYS_pread64, fd, buf, nbytes, offset);
}

EXPORTED ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset) {
    static long count;
    if (!is_tensor_data(fd, offset)) return syscall(SYS_pwrite64, fd, buf, n, offset);
    usleep((useconds_t)(1000 * setting("FAULTY_DISK_WRITE_MS")));
    for (const char *gate = getenv("FAULTY_DISK_GATE"); gate && !access(gate, F_OK);) usleep(1000);
    bool fatal = ++count == setting("FAULTY_DISK_FATAL_WRITE");
    ssize_t written = syscall(SYS_pwrite64, fd, buf, fatal ? n / 2 : n, offset);
    if (fatal) raise(SIGKILL);
    return written;
}
