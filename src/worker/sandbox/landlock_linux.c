#include "worker/sandbox/landlock.h"

#include "base/descriptor.h"
#include "link/key.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

// The kernel's interface, which the C library does not wrap and older headers lack.
enum { CALL_CREATE = 444, CALL_ADD_RULE, CALL_RESTRICT };
enum { ASK_VERSION = 1, RULE_BENEATH = 1 };

enum {
    RIGHT_WRITE = 1 << 1,
    RIGHT_READ = 1 << 2,
    RIGHT_LIST = 1 << 3,
    RIGHT_REMOVE_FOLDER = 1 << 4,
    RIGHT_REMOVE_FILE = 1 << 5,
    RIGHT_MAKE_FOLDER = 1 << 7,
    RIGHT_MAKE_FILE = 1 << 8,
    RIGHT_MOVE = 1 << 13,     // from version 2; before it nothing can move between folders
    RIGHT_TRUNCATE = 1 << 14, // from version 3; before it calls.h stands in
    RIGHTS_OF_FILES = RIGHT_READ | RIGHT_WRITE | RIGHT_TRUNCATE,
};

static const uint64_t rights_of[] = {
    [GRANT_LIST] = RIGHT_LIST,
    [GRANT_READ] = RIGHT_LIST | RIGHT_READ,
    [GRANT_USE] = RIGHT_LIST | RIGHTS_OF_FILES,
    [GRANT_KEEP] = RIGHT_LIST | RIGHTS_OF_FILES | RIGHT_REMOVE_FOLDER | RIGHT_REMOVE_FILE |
                   RIGHT_MAKE_FOLDER | RIGHT_MAKE_FILE | RIGHT_MOVE,
};

int landlock_version(void) {
    long version = syscall(CALL_CREATE, NULL, 0, ASK_VERSION);
    return version < 0 ? 0 : (int)version;
}

// The path, wherever its links lead, and every folder above that.
static void shun(struct landlock *landlock, const char *path) {
    char real[PATH_MAX];
    if (!realpath(path, real)) return;
    for (char *end = real + strlen(real); end; end = strrchr(real, '/')) {
        *end = '\0';
        struct stat facts;
        if (!stat(*real ? real : "/", &facts)) write_bytes(&landlock->shunned, &facts, sizeof facts);
    }
}

static bool is_shunned(const struct landlock *landlock, const struct stat *facts) {
    const struct stat *all = (const struct stat *)landlock->shunned.data;
    for (size_t i = 0; i < landlock->shunned.size / sizeof *all; i++) {
        if (all[i].st_dev == facts->st_dev && all[i].st_ino == facts->st_ino) return true;
    }
    return false;
}

status landlock_begin(struct landlock *landlock, struct error *error) {
    char path[PATH_MAX + sizeof KEY_PREVIOUS_SUFFIX];
    TRY(key_path(path, error));
    int version = landlock_version();
    uint64_t first_unknown = version >= 3 ? 2 * RIGHT_TRUNCATE : version == 2 ? RIGHT_TRUNCATE : RIGHT_MOVE;
    *landlock = (struct landlock){.known_rights = first_unknown - 1};
    landlock->rules = (int)syscall(CALL_CREATE, &landlock->known_rights, sizeof landlock->known_rights, 0);
    if (landlock->rules < 0) return FAIL(error, STATUS_SYSTEM, "Landlock: %s", strerror(errno));
    shun(landlock, path);
    memcpy(path + strlen(path), KEY_PREVIOUS_SUFFIX, sizeof KEY_PREVIOUS_SUFFIX);
    shun(landlock, path);
    // Where the next key will be put, even if this one is a link.
    *strrchr(path, '/') = '\0';
    shun(landlock, path);
    return STATUS_OK;
}

static void add_rule(const struct landlock *landlock, int file, uint64_t rights) {
    struct __attribute__((packed)) {
        uint64_t rights;
        int32_t file;
    } rule = {rights & landlock->known_rights, file};
    // What the kernel turns down stays out of reach, and whoever needs it will say so.
    syscall(CALL_ADD_RULE, landlock->rules, RULE_BENEATH, &rule, 0);
}

// Landlock has no exceptions, so of a folder above the key each entry is granted by itself.
// NOLINTNEXTLINE(misc-no-recursion): once for each folder on the way to the key
static void grant_at(struct landlock *landlock, int parent, const char *name, int flags, enum grant grant) {
    int file = openat(parent, name, O_PATH | O_CLOEXEC | flags);
    struct stat facts;
    struct statfs system;
    if (file < 0 || fstat(file, &facts) || fstatfs(file, &system) || S_ISLNK(facts.st_mode)) {
        descriptor_close(&file);
        return;
    }
    bool is_folder = S_ISDIR(facts.st_mode);
    if (grant == GRANT_LIST || !is_shunned(landlock, &facts)) {
        add_rule(landlock, file, rights_of[grant] & (is_folder ? UINT64_MAX : RIGHTS_OF_FILES));
    } else if (is_folder) {
        add_rule(landlock, file, RIGHT_LIST);
        struct dirent **entries = NULL;
        for (int i = scandirat(file, ".", &entries, NULL, NULL); i-- > 0; free(entries[i])) {
            const char *child = entries[i]->d_name;
            if (strcmp(child, ".") != 0 && strcmp(child, "..") != 0)
                grant_at(landlock, file, child, O_NOFOLLOW, grant);
        }
        free((void *)entries);
    }
    // An entry of /proc that nobody holds open may be made anew, without its rule.
    if (system.f_type != PROC_SUPER_MAGIC) descriptor_close(&file);
}

void landlock_grant(struct landlock *landlock, const char *path, enum grant grant) {
    grant_at(landlock, AT_FDCWD, path, 0, grant);
}

status landlock_enforce(struct landlock *landlock, struct error *error) {
    status result = syscall(CALL_RESTRICT, landlock->rules, 0)
                        ? FAIL(error, STATUS_SYSTEM, "Landlock: %s", strerror(errno))
                        : STATUS_OK;
    descriptor_close(&landlock->rules);
    writer_free(&landlock->shunned);
    return result;
}
