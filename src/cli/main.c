#include "base/alloc.h"
#include "base/log.h"
#include "cli/command.h"
#include "worker/worker.h"

#include <stdio.h>
#include <string.h>

static const struct command *const commands[] = {&worker_command, &run_command, &key_command, &cache_command};

static void print_usage(FILE *stream) {
    fputs("usage: caravan COMMAND [OPTION..]\n\nRuns one language model across several machines.\n\n",
          stream);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        fprintf(stream, "  %-8s %s\n", commands[i]->name, commands[i]->summary);
    }
    fputs("\n`caravan COMMAND --help` says more; `caravan --version` prints the version.\n", stream);
}

static status dispatch(int count, char **arguments, struct error *error) {
    const char *name = arguments[0];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return STATUS_OK;
    }
    if (strcmp(name, "--version") == 0) {
        puts("caravan " CARAVAN_VERSION);
        return STATUS_OK;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(name, commands[i]->name) == 0) return commands[i]->run(count, arguments, error);
    }
    return FAIL(error, STATUS_INVALID, "unknown command '%s'; see `caravan --help`", name);
}

int main(int count, char **arguments) {
    if (count < 2) {
        print_usage(stderr);
        return 2;
    }
    if (count == 3 && strcmp(arguments[1], ROLE_PROBE) == 0) return probe_main(arguments[2]);
    if (count == 2 && strcmp(arguments[1], ROLE_SESSION) == 0) return session_main();
    struct error error;
    status result = dispatch(count - 1, arguments + 1, &error);
    if (result == STATUS_OK && fflush(stdout)) result = FAIL(&error, STATUS_SYSTEM, "cannot write to stdout");
    if (result == STATUS_OK) return 0;
    log_line("%s", error.text);
    return result == STATUS_INVALID ? 2 : 1;
}
