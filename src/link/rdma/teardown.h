// Releases a process's RDMA resources in order as it ends. Linux would reclaim them, but macOS is reported to
// lose them until it restarts. exit() is covered by itself, and so on Thunderbolt are SIGHUP, SIGINT and
// SIGTERM, where the program leaves them at their default.
#pragma once

struct endpoint;

void teardown_enrol(struct endpoint *endpoint);
void teardown_forget(struct endpoint *endpoint);

// Call it just before _exit(), from any thread. Others that touch an RDMA link afterwards stop there.
void teardown_before_exit(void);
