#include "base/folders.h"

#include "base/alloc.h"
#include "base/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

status folder_path(enum folder folder, const char *name, char path[PATH_MAX], struct error *error) {
    static const struct {
        const char *variable, *suffix;
    } places[][3] = {
        [FOLDER_CONFIG] = {{"CARAVAN_HOME", ""},
                           {"XDG_CONFIG_HOME", "/caravan"},
                           {"HOME", "/.config/caravan"}},
        [FOLDER_CACHE] = {{"CARAVAN_HOME", "/cache"},
                          {"XDG_CACHE_HOME", "/caravan"},
                          {"HOME", "/.cache/caravan"}},
    };
    for (size_t i = 0; i < COUNT_OF(places[folder]); i++) {
        const char *root = getenv(places[folder][i].variable);
        if (!root || !*root) continue;
        int length = snprintf(path, PATH_MAX, "%s%s%s%s", root, places[folder][i].suffix, name ? "/" : "",
                              name ? name : "");
        return length < PATH_MAX
                   ? STATUS_OK
                   : FAIL(error, STATUS_TOO_LARGE, "%s is too long", places[folder][i].variable);
    }
    return FAIL(error, STATUS_INVALID, "there is no folder for Caravan's files; set CARAVAN_HOME or HOME");
}

bool make_parent_folders(const char *path) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", path);
    for (char *slash = strchr(folder + (*folder == '/'), '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (access(folder, F_OK) && mkdir(folder, 0700) && errno != EEXIST) return false;
        *slash = '/';
    }
    return true;
}

status file_publish(const char *path, const void *bytes, size_t size, bool replace, struct error *error) {
    char draft[PATH_MAX + 8];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int file = make_parent_folders(path) ? mkostemp(draft, O_CLOEXEC) : -1;
    bool done = file >= 0 && descriptor_write_at(file, bytes, size, 0) && fsync(file) == 0 &&
                (replace ? rename(draft, path) == 0 : link(draft, path) == 0 || errno == EEXIST);
    if (!done) error_format(error, "cannot write %s: %s", path, strerror(errno));
    if (file >= 0) {
        close(file);
        unlink(draft);
    }
    return done ? STATUS_OK : STATUS_SYSTEM;
}
