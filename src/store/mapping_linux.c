#include "store/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A line is: START-END PERMISSIONS OFFSET DEVICE INODE PATH
static bool describe(char *line, uintptr_t address, size_t size, struct mapping *mapping) {
    uintptr_t start = strtoull(line, &line, 16);
    uintptr_t end = strtoull(line + 1, &line, 16);
    if (address < start || size > end - address || strncmp(line, " r--s ", 6) != 0) return false;
    mapping->offset = strtoull(line + 6, &line, 16) + (address - start);
    line = strchr(line + 1, ' ');
    if (!line) return false;
    mapping->inode = strtoull(line, &line, 10);
    line = strchr(line, '/');
    if (!line) return false;
    snprintf(mapping->path, sizeof mapping->path, "%.*s", (int)strcspn(line, "\n"), line);
    return true;
}

bool mapping_find(const void *bytes, size_t size, struct mapping *mapping) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return false;
    bool found = false;
    char line[PATH_MAX + 128];
    while (fgets(line, sizeof line, maps)) {
        const char *dash = strchr(line, '-');
        if (!dash || strtoull(dash + 1, NULL, 16) <= (uintptr_t)bytes) continue;
        found = describe(line, (uintptr_t)bytes, size, mapping);
        break;
    }
    fclose(maps);
    return found;
}

// A read lease is refused exactly then. Should a writer come during the instant that we hold it, we are sent
// a signal, so that is first changed to one that is ignored by default.
bool file_has_writer(int file) {
    if (fcntl(file, F_SETSIG, SIGURG)) return false;
    if (fcntl(file, F_SETLEASE, F_RDLCK)) return errno == EAGAIN;
    fcntl(file, F_SETLEASE, F_UNLCK);
    return false;
}

void file_read_ahead(int file, size_t size) {
    posix_fadvise(file, 0, (off_t)size, POSIX_FADV_WILLNEED);
}
