// What the fuzz targets and their seeds share: a device's buffers, and small graphs of the ops that have
// rules.
#pragma once

#include "check.h"
#include "wire/inflate.h"

#define SCENE_BUFFER_BYTES (64 * KIB)
#define SCENE_BUFFERS 2
#define SCENE_GRAPHS 18
#define SCENE_DEVICES 2
#define SCENE_TAG 7 // for the ids of a stock client's buffers

// Inputs that ask for more tensors than this, yet stay within the protocol's limit, would only be slow.
#define MOST_FUZZED_TENSORS 256

// The first byte of an input to fuzz_message says what the rest is.
enum input_kind { INPUT_FRAMES, INPUT_PREAMBLE, INPUT_VERDICT, INPUT_KIND_COUNT };

// libFuzzer keeps the input only if the program crashes.
#define HOLDS(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), abort()))

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Buffers 1 to SCENE_BUFFERS exist.
const struct buffer_table *scene_buffers(void);

// The graph of that number, with its tensors in buffer 1. Free `*context` after it.
struct ggml_cgraph *scene_graph(int number, struct ggml_context **context);

// Ends the program unless every tensor lies in its buffer and refers only to tensors before it.
void scene_check(const struct inflated_graph *inflated, bool placed);
