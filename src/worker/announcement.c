#include "worker/announcement.h"

#include "base/descriptor.h"
#include "base/host.h"
#include "base/log.h"
#include "base/parse.h"
#include "base/thread.h"
#include "link/key.h"
#include "worker/spawn.h"
#include "worker/supervisor.h"

#include <libgen.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define RECHECK_SECONDS 3
#define START_TIMEOUT_NS (5 * SECOND_NS)

static struct {
    struct whereabouts whereabouts; // as last tried
    struct child child;
    bool is_running;
    struct error obstacle;
} announcer;

status discovery_from_environment(bool *enabled, struct error *error) {
    static const char *const names[] = {"on", "off"};
    size_t choice = 0;
    TRY(parse_environment_choice("CARAVAN_DISCOVERY", names, COUNT_OF(names), &choice, error));
    *enabled = choice == 0;
    return STATUS_OK;
}

static struct whereabouts current_whereabouts(void) {
    struct whereabouts whereabouts = {0};
    tcp_announce(&supervisor.listeners, &whereabouts);
    return whereabouts;
}

static int stop_announcer(void) {
    supervisor.is_announced = false;
    if (!announcer.is_running) return 0;
    announcer.is_running = false;
    return child_reap(&announcer.child);
}

static void start_announcer(void) {
    struct error *obstacle = &announcer.obstacle;
    announcer.whereabouts = current_whereabouts();
    if (spawn_self((const char *[]){"caravan", ROLE_ANNOUNCER, NULL}, true, &announcer.child, obstacle))
        return;
    announcer.is_running = true;
    int socket = announcer.child.sockets[0];
    if (!descriptor_send(socket, &announcer.whereabouts, sizeof announcer.whereabouts, -1) ||
        !descriptor_wait(socket, POLLIN, clock_now_ns() + START_TIMEOUT_NS) ||
        !descriptor_receive(socket, obstacle, sizeof *obstacle, NULL)) {
        error_format(obstacle, "the announcing process did not start");
        kill(announcer.child.process, SIGKILL);
    }
    supervisor.is_announced = !*obstacle->text;
    if (*obstacle->text) stop_announcer();
}

static bool addresses_have_changed(void) {
    struct whereabouts now = current_whereabouts();
    bool changed = now.address_count != announcer.whereabouts.address_count;
    for (size_t i = 0; i < now.address_count && !changed; i++) {
        changed = !address_equal(&now.addresses[i], &announcer.whereabouts.addresses[i]);
    }
    return changed;
}

static void *keep_announced(void *unused) {
    (void)unused;
    for (;;) {
        sleep(RECHECK_SECONDS);
        bool has_ended = announcer.is_running && descriptor_wait(announcer.child.sockets[0], POLLIN, 0);
        if (!has_ended && !addresses_have_changed()) continue;
        bool was_announced = supervisor.is_announced;
        int wait_status = stop_announcer();
        if (WIFSIGNALED(wait_status))
            log_line("the announcing process ended on signal %d", WTERMSIG(wait_status));
        start_announcer();
        if (supervisor.is_announced && !was_announced) log_line("now announced by mDNS");
        if (!supervisor.is_announced && was_announced)
            log_line("no longer announced: %s", announcer.obstacle.text);
    }
    return NULL;
}

// Appends one word for a POSIX shell.
static void write_word(struct writer *command, const char *word) {
    bool plain =
        strlen(word) == strspn(word, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-+@:");
    if (!plain) write_bytes(command, "'", 1);
    for (; *word; word++) write_bytes(command, *word == '\'' ? "'\\''" : word, *word == '\'' ? 4 : 1);
    if (!plain) write_bytes(command, "'", 1);
}

// A command that ssh runs has neither this shell's PATH nor its variables.
static void print_key_command(const char *host) {
    struct writer remote = {0};
    char path[PATH_MAX];
    struct error error;
    if ((getenv("CARAVAN_HOME") || getenv("XDG_CONFIG_HOME")) && key_path(path, &error) == STATUS_OK) {
        char folder[PATH_MAX];
        write_bytes(&remote, "CARAVAN_HOME=", strlen("CARAVAN_HOME="));
        write_word(&remote, realpath(dirname(path), folder) ? folder : path);
        write_bytes(&remote, " ", 1);
    }
    write_word(&remote, realpath(host_own_program(), path) ? path : "caravan");
    write_bytes(&remote, " key set", sizeof " key set");
    const char *user = getenv("USER");
    char login[2 * HOST_BYTES];
    snprintf(login, sizeof login, "%s%s%s", user ? user : "", user && *user ? "@" : "", host);
    struct writer words = {0};
    write_word(&words, login);
    write_bytes(&words, " ", 1);
    write_word(&words, (const char *)remote.data);
    printf("  caravan key show | ssh %.*s\n", (int)words.size, (const char *)words.data);
    writer_free(&words);
    writer_free(&remote);
}

static void print_invitation(const struct whereabouts *whereabouts) {
    struct address address = whereabouts->addresses[0];
    for (size_t i = 0; i < whereabouts->address_count && address_is_loopback(&address); i++) {
        address = whereabouts->addresses[i];
    }
    if (!whereabouts->address_count) {
        gethostname(address.host, sizeof address.host - 1);
        address.port = supervisor.address.port;
    }
    struct address_text text = address_format(&address);
    const char *quote = *text.text == '[' ? "'" : "";
    printf("\nOn the machine that has the model, type:\n");
    print_key_command(address.host);
    if (supervisor.is_announced) {
        printf("  caravan serve MODEL.gguf\n"
               "Where multicast is blocked, add --rpc %s%s%s, or list that address in "
               "~/.config/caravan/hosts.\n",
               quote, text.text, quote);
    } else {
        printf("  caravan serve MODEL.gguf --rpc %s%s%s\n", quote, text.text, quote);
    }
    printf("Without ssh, paste what `caravan key show` prints there into `caravan key set` here.\n");
    if (whereabouts->address_count < 2) return;
    printf("This worker's addresses are");
    for (size_t i = 0; i < whereabouts->address_count; i++) {
        printf("%s %s", i ? "," : "", address_format(&whereabouts->addresses[i]).text);
    }
    printf(".\n");
}

void announcement_start(bool by_mdns) {
    struct whereabouts whereabouts = current_whereabouts();
    if (whereabouts_are_loopback(&whereabouts)) {
        printf("Only this machine can use it; `-H 0.0.0.0` offers it to others.\n");
        return;
    }
    if (by_mdns) start_announcer();
    if (supervisor.is_announced) {
        printf("announced by mDNS\n");
    } else {
        printf("not announced by mDNS: %s\n", by_mdns ? announcer.obstacle.text : "that is turned off");
    }
    print_invitation(&whereabouts);
    if (by_mdns) thread_start(keep_announced, NULL);
}
