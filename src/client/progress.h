// Shows on stderr how a load is going: a bar on a terminal, and otherwise a line every few seconds. A quick
// load shows nothing. Safe from any thread.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// `bytes` more are to be loaded into a buffer. Until they all have been named, its size stands in for the
// total.
void progress_expect(unsigned rank, uint64_t buffer, uint64_t buffer_bytes, uint64_t bytes);

// `sent`: they crossed a link, rather than being found on the worker.
void progress_advance(uint64_t bytes, bool sent);

void progress_finish(void);
