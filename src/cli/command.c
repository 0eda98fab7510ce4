#include "cli/command.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

status command_next_option(const struct command *command, int count, char **arguments,
                           const char *short_options, const struct option *long_options, int *option,
                           struct error *error) {
    char specification[64];
    snprintf(specification, sizeof specification, "+:h%s", short_options);
    opterr = 0;
    const char *typed = optind < count ? arguments[optind] : "";
    *option = getopt_long_only(count, arguments, specification, long_options, NULL);
    if (*option == 'h') {
        fputs(command->help, stdout);
        exit(0);
    }
    if (*option == ':') return FAIL(error, STATUS_INVALID, "%s needs a value", typed);
    if (*option != '?') return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "unknown option '%s'; see `caravan %s --help`", typed, command->name);
}

status command_expect_end(const struct command *command, int count, char **arguments, struct error *error) {
    if (optind >= count) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "unexpected '%s'; see `caravan %s --help`", arguments[optind],
                command->name);
}

status command_check_folder(const char *option, const char *path, struct error *error) {
    DIR *folder = opendir(path);
    if (!folder) return FAIL(error, STATUS_INVALID, "%s '%s': %s", option, path, strerror(errno));
    closedir(folder);
    return STATUS_OK;
}
