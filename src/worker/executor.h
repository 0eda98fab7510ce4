// An executor is the thread that runs one device's commands, in order. It lasts as long as the session.
#pragma once

#include "link/channel.h"

struct executor;

// Opens the session's device of that index.
MUST_CHECK status executor_start(size_t index, struct executor **executor, struct error *error);

// These need the hub's lock, and set `*packet` to NULL when they keep it.
MUST_CHECK status executor_enqueue(struct executor *executor, struct packet **packet, struct error *error);

// Answers a QUERY on another thread, so that it never waits behind a graph.
MUST_CHECK status executor_ask(struct executor *executor, struct packet **packet, struct error *error);
