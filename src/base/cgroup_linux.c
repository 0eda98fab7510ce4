#include "base/cgroup.h"

#include "base/parse.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CGROUP_ROOT "/sys/fs/cgroup"

static bool list_contains(char *list, const char *name) {
    for (char *item = list_next(&list); item; item = list_next(&list)) {
        if (strcmp(item, name) == 0) return true;
    }
    return false;
}

void cgroup_visit(const char *controller, void (*visit)(const char *folder, void *context), void *context) {
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups) return;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups)) {
        char *path = line;
        strsep(&path, ":");
        char *controllers = strsep(&path, ":");
        if (!path) continue;
        bool unified = !*controllers;
        if (!unified && !list_contains(controllers, controller)) continue;
        // Inside a container the lower folders may be absent and the mount's root is the container's group,
        // so the walk always includes the root.
        char folder[PATH_MAX + 64];
        int root = snprintf(folder, sizeof folder, CGROUP_ROOT "/%s", unified ? "." : controller);
        snprintf(folder + root, sizeof folder - (size_t)root, "%s", text_trim(path));
        for (char *cut = strchr(folder, '\0'); cut; cut = strrchr(folder + root, '/')) {
            *cut = '\0';
            visit(folder, context);
        }
    }
    fclose(groups);
}

bool kernel_file_number(const char *folder, const char *file, const char *label, uint64_t *number) {
    char text[PATH_MAX + 128];
    snprintf(text, sizeof text, "%s/%s", folder, file);
    FILE *stream = fopen(text, "re");
    if (!stream) return false;
    bool found = false;
    while (fgets(text, sizeof text, stream)) {
        if (strncmp(text, label, strlen(label)) != 0) continue;
        const char *value = text_trim(text + strlen(label));
        found = isdigit((unsigned char)*value);
        if (found) *number = strtoull(value, NULL, 10);
        break;
    }
    fclose(stream);
    return found;
}
