// Seeded values of any ggml type, and a measure of how far results differ.
#pragma once

#include "check.h"

#include <ggml.h>

#include <stdbool.h>

// Whether ggml can read rows of this type as floats.
bool type_holds_numbers(enum ggml_type type);

// Finite values of about unit size. Quantised blocks are random bits, so every code and scale occurs.
void fill_values(uint64_t *seed, enum ggml_type type, void *data, int64_t count);

// The same in memory of exactly their size, so that a sanitiser sees any overrun. Release with free().
void *new_values(uint64_t *seed, enum ggml_type type, int64_t count);

// By ggml's own conversion.
void read_values(enum ggml_type type, const void *data, float *values, int64_t count);

// The largest difference, as a fraction of the expected values' root mean square. Infinite if the two differ
// in which values are finite.
double relative_error(const float *actual, const float *expected, int64_t count);

// The index of the first instruction set that a test checks. With the arguments `--emulated SET` that is the
// best, and it is checked against the next best. That one is checked on real processors, and shares the
// emulator's own faults: Bochs 2.7 rounds some floats to the wrong half.
int first_set_to_check(int argc, char **argv);
