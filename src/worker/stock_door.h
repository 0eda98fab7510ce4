// The supervisor's side of stock llama.cpp clients: greeting them, and finding each a session.
#pragma once

#include "worker/lobby.h"
#include "worker/roster.h"

// They prove nothing, so they never get all of MAX_SESSIONS.
#define MAX_STOCK_SESSIONS 16

// Fails if the ggml that this was built against speaks a version that we do not know.
MUST_CHECK status stock_door_check(struct error *error);

// A line for the worker's start.
void stock_door_print(void);

// Waits for the visitor's first byte, and leaves it to be read.
bool stock_door_hears_knock(const struct visitor *visitor);

// Returns once a session has the connection. The error is for the log, unless the status is STATUS_CLOSED.
MUST_CHECK status stock_door_serve(struct roster *roster, struct visitor *visitor,
                                   const struct address *caller, struct error *error);
