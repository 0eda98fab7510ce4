#include "driver.h"

#include "base/alloc.h"
#include "base/parse.h"

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void give_up(const char *problem) {
    fprintf(stderr, "driver: %s\n", problem);
    _Exit(3);
}

size_t number(const char *text, size_t limit) {
    uint64_t value = 0;
    struct error error;
    require(parse_number("an argument", text, 0, limit - 1, &value, &error) == STATUS_OK, error.text);
    return value;
}

static const struct command *find(const struct command *commands, const char *name) {
    while (commands->name && strcmp(commands->name, name) != 0) commands++;
    return commands->name ? commands : NULL;
}

static void obey(char *line) {
    const char *name = strsep(&line, "\t");
    char *arguments[8];
    size_t count = 0;
    while (line && count < COUNT_OF(arguments)) arguments[count++] = strsep(&line, "\t");
    const struct command *command = find(buffer_commands, name);
    if (!command) command = find(model_commands, name);
    require(command && command->argument_count == count, "no such command");
    command->run(arguments);
    putchar('\n');
}

int main(void) {
    setvbuf(stdout, NULL, _IONBF, 0);
    llama_backend_init();
    puts("ready");
    char line[8192];
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = '\0';
        obey(line);
    }
    return 0;
}
