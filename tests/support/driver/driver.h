// A client of libllama and libggml that a test steers one step at a time. Each line of stdin is a command and
// its arguments, separated by tabs; each is answered by one line of stdout.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define MAX_SLOTS 4

struct command {
    const char *name;
    size_t argument_count;
    void (*run)(char **arguments); // prints its answer, without the newline
};

// Each list ends with an empty entry.
extern const struct command buffer_commands[];
extern const struct command model_commands[];

// Any problem, such as a number that is not below its limit, ends the program with status 3.
_Noreturn void give_up(const char *problem);
size_t number(const char *text, size_t limit);

static inline void require(bool condition, const char *problem) {
    if (!condition) give_up(problem);
}
