#include "link/key.h"
#include "base/log.h"
#include "cli/command.h"

#include <string.h>
#include <unistd.h>

static status replace(const struct key *key, struct error *error) {
    char path[PATH_MAX];
    TRY(key_path(path, error));
    TRY(key_store(key, error));
    log_line("the key is saved in %s", path);
    return STATUS_OK;
}

static status run(int count, char **arguments, struct error *error) {
    static const struct option options[] = {{"help", no_argument, NULL, 'h'}, {0}};
    int option = 0;
    TRY(command_next_option(&key_command, count, arguments, "", options, &option, error));
    const char *verb = optind < count ? arguments[optind++] : "";
    TRY(command_next_option(&key_command, count, arguments, "", options, &option, error));
    if (optind < count) {
        return FAIL(
            error, STATUS_INVALID,
            "a key is never an argument, where others could see it; `caravan key set` reads it from stdin");
    }
    struct key key;
    if (strcmp(verb, "set") == 0) {
        if (isatty(STDIN_FILENO)) fputs("Paste the key: ", stderr);
        TRY(key_read(stdin, "the input", &key, error));
        return replace(&key, error);
    }
    if (strcmp(verb, "new") == 0) {
        random_fill(key.bytes, KEY_BYTES);
        TRY(replace(&key, error));
    } else if (strcmp(verb, "show") == 0) {
        TRY(key_load(&key, error));
    } else {
        return FAIL(error, STATUS_INVALID, "`caravan key` takes show, set or new");
    }
    puts(key_format(&key).text);
    return STATUS_OK;
}

const struct command key_command = {
    .name = "key",
    .summary = "show or change the cluster key",
    .help = "usage: caravan key show | set | new\n\n"
            "Every machine in a cluster holds the same key.\n\n"
            "  show   print the key, making one if there is none\n"
            "  set    read a key from stdin and save it\n"
            "  new    make, save and print a new key\n\n"
            "To add a machine: caravan key show | ssh OTHER caravan key set\n"
            "A replaced key is kept beside the new one, as key.previous.\n",
    .run = run,
};
