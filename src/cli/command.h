// The commands of `caravan`, and what they share. Data goes to stdout and diagnostics to stderr.
#pragma once

#include "base/status.h"

#include <getopt.h>

struct command {
    const char *name;
    const char *summary;
    const char *help;
    // `arguments[0]` is the command's name. STATUS_INVALID means that the command line is at fault.
    status (*run)(int count, char **arguments, struct error *error);
};

extern const struct command cache_command;
extern const struct command doctor_command;
extern const struct command key_command;
extern const struct command plan_command;
extern const struct command run_command;
extern const struct command serve_command;
extern const struct command status_command;
extern const struct command worker_command;

// getopt_long() that stops at the first operand. `*option` is -1 at the end. It answers --help itself, which
// every table must list as 'h'.
MUST_CHECK status command_next_option(const struct command *command, int count, char **arguments,
                                      const char *short_options, const struct option *long_options,
                                      int *option, struct error *error);

// After the options, for a command that takes no operands.
MUST_CHECK status command_expect_end(const struct command *command, int count, char **arguments,
                                     struct error *error);

// That `path`, the value of `option`, is a folder that exists.
MUST_CHECK status command_check_folder(const char *option, const char *path, struct error *error);
