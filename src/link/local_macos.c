#include "link/local.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

// A file in the user's own temporary folder, which the system clears.
socklen_t local_address(const char *name, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_len = sizeof *address, .sun_family = AF_UNIX};
    char folder[sizeof address->sun_path] = "/tmp/";
    confstr(_CS_DARWIN_USER_TEMP_DIR, folder, sizeof folder);
    snprintf(address->sun_path, sizeof address->sun_path, "%scaravan-%s", folder, name);
    return sizeof *address;
}

bool local_peer_is_same_user(int socket) {
    uid_t user = 0;
    gid_t group = 0;
    return getpeereid(socket, &user, &group) == 0 && user == geteuid();
}

// Such an object can be given a size only once.
bool local_memory_open(size_t size, int *memory) {
    char name[32];
    snprintf(name, sizeof name, "/caravan-%08x%08x", arc4random(), arc4random());
    *memory = shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    return *memory >= 0 && !shm_unlink(name) && !ftruncate(*memory, (off_t)size);
}
