#include "base/alloc.h"
#include "base/ggml_build.h"
#include "base/log.h"
#include "cli/command.h"
#include "cluster/mdns.h"
#include "cluster/measurements.h"
#include "worker/announcement.h"
#include "worker/worker.h"

#include <stdio.h>
#include <string.h>

static const struct command *const commands[] = {&worker_command, &serve_command,  &plan_command,
                                                 &run_command,    &status_command, &doctor_command,
                                                 &key_command,    &cache_command};

static void print_usage(FILE *stream) {
    fputs("usage: caravan COMMAND [OPTION..]\n\nRuns one language model across several machines.\n\n",
          stream);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        fprintf(stream, "  %-8s %s\n", commands[i]->name, commands[i]->summary);
    }
    fputs("\nTo serve a model on a cluster:\n"
          "  caravan key show | ssh OTHER caravan key set   once for each other machine\n"
          "  caravan worker -H 0.0.0.0                      on each other machine\n"
          "  caravan serve model.gguf                       on this one\n\n"
          "`caravan COMMAND --help` says more. `caravan --version` names the llama.cpp that it was built "
          "for.\n",
          stream);
}

static status dispatch(int count, char **arguments, struct error *error) {
    if (count == 2 && strcmp(arguments[0], "help") == 0) {
        arguments[0] = arguments[1];
        arguments[1] = "--help";
    }
    const char *name = arguments[0];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return STATUS_OK;
    }
    if (strcmp(name, "--version") == 0) {
        printf("caravan %s\nfor %s\n", CARAVAN_VERSION, ggml_build_name());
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
    if (count == 2 && strcmp(arguments[1], ROLE_ANNOUNCER) == 0) return announcer_main();
    if (count == 2 && strcmp(arguments[1], ROLE_BROWSER) == 0) return browser_main();
    if (count == 2 && strcmp(arguments[1], ROLE_MEASURE) == 0) return measurements_main();
    struct error error;
    status result = dispatch(count - 1, arguments + 1, &error);
    if (result == STATUS_OK && fflush(stdout)) result = FAIL(&error, STATUS_SYSTEM, "cannot write to stdout");
    if (result == STATUS_OK) return 0;
    log_line("%s", error.text);
    return result == STATUS_INVALID ? 2 : 1;
}
