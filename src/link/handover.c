#include "link/handover.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "link/local.h"

#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>

#define TIMEOUT_NS (10 * SECOND_NS)

// Each device claims its file before it is handed another.
static struct {
    bool is_held;
    int file;
    struct stat facts;
} handed[MAX_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Each piece is a few bytes on a local socket, sent at once, so it arrives at once.
static bool await(int socket, void *bytes, size_t size, int *passed) {
    return descriptor_wait(socket, POLLIN, clock_now_ns() + TIMEOUT_NS) &&
           descriptor_receive(socket, bytes, size, passed);
}

void handover_send(const struct ticket *ticket, int file) {
    struct preamble preamble = {.purpose = PURPOSE_FILE};
    memcpy(preamble.session, ticket->session, SESSION_ID_BYTES);
    uint8_t bytes[PREAMBLE_BYTES];
    preamble_encode(&preamble, bytes);
    int socket = -1;
    struct error error;
    if (local_connect(ticket->whereabouts.local_name, &socket, &error) == STATUS_OK &&
        descriptor_send(socket, bytes, PREAMBLE_BYTES, -1) && await(socket, bytes, VERDICT_BYTES, NULL) &&
        verdict_decode(bytes, &error) == STATUS_OK && descriptor_send(socket, "", 1, file)) {
        await(socket, bytes, 1, NULL);
    }
    descriptor_close(&socket);
}

void handover_receive(int socket) {
    char byte = 0;
    int file = -1;
    struct stat facts;
    if (!local_peer_is_same_user(socket) || !await(socket, &byte, 1, &file) || file < 0) return;
    bool is_plain = !fstat(file, &facts) && S_ISREG(facts.st_mode);
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < COUNT_OF(handed) && is_plain && file >= 0; i++) {
        if (handed[i].is_held) continue;
        handed[i].is_held = true;
        handed[i].file = file;
        handed[i].facts = facts;
        file = -1;
    }
    pthread_mutex_unlock(&lock);
    descriptor_close(&file);
    descriptor_send(socket, &byte, 1, -1);
}

int handover_claim(uint64_t device, uint64_t inode) {
    int file = -1;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < COUNT_OF(handed) && file < 0; i++) {
        if (!handed[i].is_held || (uint64_t)handed[i].facts.st_dev != device ||
            handed[i].facts.st_ino != inode)
            continue;
        handed[i].is_held = false;
        file = handed[i].file;
    }
    pthread_mutex_unlock(&lock);
    return file;
}
