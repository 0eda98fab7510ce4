// The worker's entry points: the supervisor, and the two kinds of process that it starts from its own
// program.
#pragma once

#include "store/store.h"
#include "wire/description.h"
#include "worker/experts/ledger.h"

#define ROLE_PROBE "internal-probe"
#define ROLE_SESSION "internal-session"

// Where a worker looks for weights before it asks for them.
struct storage {
    bool has_store;
    struct store_options store;
    char models[PATH_MAX]; // "" for none
};

struct worker_options {
    struct address address;
    struct address metrics; // its host is empty for none
    bool keeps_quiet;       // it does not announce itself
    const char *devices;    // comma-separated names; "" for the GPUs, or the CPU if there are none
    int thread_count;
    struct expert_options experts;
    uint64_t memory_limit_bytes; // for each device, across all sessions
    bool use_engine;             // otherwise CPU devices run on ggml's backend
    bool stock_clients;          // llama.cpp's own RPC clients are let in, without a key
    struct storage storage;
    // A socket, or -1. A worker that has one reports its port there in place of printing, and lives until the
    // other end is closed.
    int lifeline;
};

#define NO_MEMORY_LIMIT UINT64_MAX

// Returns only on failure, or when the lifeline ends.
MUST_CHECK status supervisor_run(const struct worker_options *options, struct error *error);

int probe_main(const char *devices);
int session_main(void);
