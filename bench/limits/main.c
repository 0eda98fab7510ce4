// Prints, as JSON, the two limits that the given number of threads put on inference on this machine.
#include "multiply.h"
#include "read.h"
#include "team.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    char *end = NULL;
    long threads = argc == 2 ? strtol(argv[1], &end, 10) : 0;
    if (threads < 1 || threads > TEAM_MAX_THREADS || *end) {
        fprintf(stderr, "usage: machine-limits THREADS (1 to %d)\n", TEAM_MAX_THREADS);
        return EXIT_FAILURE;
    }
    read_limit reads = read_limit_measure((int)threads);
    multiply_limit multiplies = multiply_limit_measure((int)threads);
    printf("{\"bytes_per_second\": %.0f, \"streams\": %d, \"prefetch_bytes\": %d, "
           "\"multiply_adds_per_second\": %.0f, \"instruction\": \"%s\"}\n",
           reads.bytes_per_second, reads.streams, reads.prefetch_bytes, multiplies.per_second,
           multiplies.instruction ? multiplies.instruction : "");
    return EXIT_SUCCESS;
}
