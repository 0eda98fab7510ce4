#include "unit/workers.h"

#include "base/descriptor.h"
#include "check.h"

#include <fcntl.h>
#include <ftw.h>
#include <ggml-backend.h>
#include <string.h>
#include <unistd.h>

static char home[] = "/tmp/caravan-test-XXXXXX";

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *walk) {
    (void)file, (void)kind, (void)walk;
    return remove(path);
}

static void remove_home(void) {
    nftw(home, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *test_home(void) {
    if (strstr(home, "XXXXXX")) {
        CHECK(mkdtemp(home));
        setenv("CARAVAN_HOME", home, 1);
        atexit(remove_home);
    }
    return home;
}

struct address worker_start(const char *devices, const char *option) {
    test_home();
    struct error error;
    int lifeline[2];
    CHECK_OK(descriptor_pair(lifeline, &error));
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        dup2(lifeline[1], 3);
        fcntl(3, F_SETFD, 0);
        execl(CARAVAN_PROGRAM, "caravan", "worker", "-p", "0", "-t", "1", "-d", devices, option,
              "--internal-lifeline", NULL);
        _exit(127);
    }
    close(lifeline[1]);
    struct address address = {.host = "127.0.0.1"};
    CHECK(descriptor_receive(lifeline[0], &address.port, sizeof address.port, NULL));
    return address;
}

void plugin_load(const struct address *workers, size_t count) {
    struct error list = {""};
    for (size_t i = 0; i < count; i++)
        error_format(&list, "%s%s,", list.text, address_format(&workers[i]).text);
    setenv("CARAVAN_RPC", list.text, 1);
    CHECK(ggml_backend_load(CARAVAN_PLUGIN));
}
