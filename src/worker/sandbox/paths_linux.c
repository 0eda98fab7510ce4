#include "worker/sandbox/paths.h"

#include "base/host.h"
#include "store/library.h"

#include <glob.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Patterns for glob(), between spaces. Of /proc, other processes' entries are left out: their command lines
// may hold prompts and passwords.
static const char system_files[] =
    "/usr /lib /lib64 /opt /nix/store /gnu/store /sys /dev/random /dev/urandom /etc/ld.so.cache "
    "/etc/localtime "
    "/etc/ssl/openssl.cnf /proc/self /proc/cpuinfo /proc/meminfo /proc/stat /proc/sys";
static const char network_files[] = "/etc/hosts /etc/host.conf /etc/resolv.conf /etc/nsswitch.conf "
                                    "/etc/gai.conf /etc/libibverbs.d /etc/libnl*";
static const char gpu_files[] =
    "/etc/vulkan /etc/glvnd /etc/OpenCL /etc/drirc /etc/nvidia* /etc/amd /etc/nv_tegra_release /proc/driver "
    "/proc/devices /proc/modules /proc/filesystems /proc/version /run/udev/data /run/nvidia/driver";
// NVIDIA's driver gives up if it cannot name its threads through /proc.
static const char gpu_devices[] =
    "/dev/dri /dev/kfd /dev/accel /dev/dxg /dev/nvidia* /dev/nvmap /dev/nvhost-* "
    "/dev/nvgpu /dev/kgsl-* /dev/mali* /proc/self/task";

// Variables that list where libraries load things from, and what to grant from the folder of each entry; NULL
// for the entry itself.
static const struct {
    const char *variable, *beside;
} pointers[] = {
    {"CARAVAN_SANDBOX_READ", NULL},
    {"LD_LIBRARY_PATH", NULL},
    {"GGML_BACKEND_PATH", "."},
    {"CARAVAN_VERBS_LIBRARY", NULL},
    {"OPENSSL_CONF", NULL},
    {"ROCM_PATH", NULL},
    {"ONEAPI_ROOT", NULL},
    // A Vulkan driver's manifest lies in share/vulkan/icd.d, and names a library.
    {"VK_DRIVER_FILES", NULL},
    {"VK_DRIVER_FILES", "../../../lib"},
    {"VK_ICD_FILENAMES", NULL},
    {"VK_ICD_FILENAMES", "../../../lib"},
    {"VK_ADD_DRIVER_FILES", NULL},
    {"VK_ADD_DRIVER_FILES", "../../../lib"},
};

static const char *const cache_variables[] = {"MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH",
                                              "CUDA_CACHE_PATH"};

static void grant_matches(struct landlock *landlock, const char *patterns, enum grant grant) {
    char *copy = strdup(patterns);
    for (char *rest = copy; rest;) {
        glob_t found = {0};
        glob(strsep(&rest, " "), GLOB_NOSORT, NULL, &found);
        for (size_t i = 0; i < found.gl_pathc; i++) landlock_grant(landlock, found.gl_pathv[i], grant);
        globfree(&found);
    }
    free(copy);
}

static void grant_beside(struct landlock *landlock, const char *file, const char *relative) {
    char real[PATH_MAX];
    char path[2 * PATH_MAX];
    if (!realpath(file, real)) return;
    snprintf(path, sizeof path, "%.*s/%s", (int)(strrchr(real, '/') - real), real, relative);
    landlock_grant(landlock, path, GRANT_READ);
}

// Libraries load others from their own folders. A conda environment has ggml's backends, Vulkan's drivers and
// OpenSSL's settings next door.
static int grant_library(struct dl_phdr_info *library, size_t size, void *landlock) {
    static const char *const neighbours[] = {"../bin", "../share/vulkan", "../etc/vulkan",
                                             "../ssl/openssl.cnf"};
    (void)size;
    if (!strchr(library->dlpi_name, '/')) return 0;
    grant_beside(landlock, library->dlpi_name, ".");
    for (size_t i = 0; strstr(library->dlpi_name, "/libggml-base") && i < COUNT_OF(neighbours); i++)
        grant_beside(landlock, library->dlpi_name, neighbours[i]);
    return 0;
}

static void grant_software(struct landlock *landlock) {
    grant_matches(landlock, system_files, GRANT_READ);
    grant_matches(landlock, "/dev/null /dev/zero", GRANT_USE);
    landlock_grant(landlock, host_own_program(), GRANT_READ);
    dl_iterate_phdr(grant_library, landlock);
    for (size_t i = 0; i < COUNT_OF(pointers); i++) {
        const char *value = getenv(pointers[i].variable);
        char *copy = value ? strdup(value) : NULL;
        for (char *rest = copy; rest;) {
            const char *entry = strsep(&rest, ":");
            if (pointers[i].beside) {
                grant_beside(landlock, entry, pointers[i].beside);
            } else {
                landlock_grant(landlock, entry, GRANT_READ);
            }
        }
        free(copy);
    }
}

static void grant_own_folder(struct landlock *landlock, const char *folder) {
    char inside[PATH_MAX + 1];
    snprintf(inside, sizeof inside, "%s/", folder);
    if (*folder && make_parent_folders(inside)) landlock_grant(landlock, folder, GRANT_KEEP);
}

// Drivers keep the shaders that they compile, and some need temporary files. That is code, so strangers'
// sessions share no folder with any other program.
static void grant_driver_caches(struct landlock *landlock, const struct needs *needs) {
    struct shelf shelf = needs->storage->store.shelf;
    struct error ignored;
    if (!*shelf.path && shelf_locate(NULL, &shelf, &ignored) != STATUS_OK) return;
    *strrchr(shelf.path, '/') = '\0';
    struct shelf_path folder = shelf_file(&shelf, needs->is_stock ? "drivers-stock" : "drivers");
    grant_own_folder(landlock, folder.text);
    setenv("XDG_CACHE_HOME", folder.text, 1);
    setenv("XDG_RUNTIME_DIR", folder.text, 1);
    setenv("TMPDIR", folder.text, 1);
    for (size_t i = 0; i < COUNT_OF(cache_variables); i++) {
        const char *chosen = needs->is_stock ? NULL : getenv(cache_variables[i]);
        if (chosen && *chosen) {
            grant_own_folder(landlock, chosen);
        } else {
            setenv(cache_variables[i], folder.text, 1);
        }
    }
}

// Only the models among the files, which may lie anywhere that a link leads.
static void grant_model(const char *path, bool is_folder, void *landlock) {
    landlock_grant(landlock, path, is_folder ? GRANT_LIST : GRANT_READ);
}

void paths_grant(struct landlock *landlock, const struct needs *needs) {
    grant_software(landlock);
    if (needs->has_gpu) {
        grant_matches(landlock, gpu_files, GRANT_READ);
        grant_matches(landlock, gpu_devices, GRANT_USE);
        grant_driver_caches(landlock, needs);
    }
    if (needs->is_stock) return;
    grant_matches(landlock, network_files, GRANT_READ);
    landlock_grant(landlock, "/dev/infiniband", GRANT_USE);
    if (needs->storage->has_store) grant_own_folder(landlock, needs->storage->store.shelf.path);
    if (*needs->storage->models) library_survey(needs->storage->models, grant_model, landlock);
}
