// A session is the process that serves one client. There is one per process, and the hub's lock guards it.
#pragma once

#include "link/address.h"
#include "link/hub.h"
#include "worker/roster.h"

struct session {
    struct session_config config;
    struct address_text client_name;
    int64_t patience_ns; // with a client that is silent or out of reach
    struct hub *hub;
    struct channel *client;
    bool client_is_local;
    struct lanes *lanes; // the client's link's; set before the first command
    bool started;
    bool tracing;
    unsigned first_rank; // the client's number for our first device
    bool failed;
    struct error failure;
};

extern struct session session;

// With the lock. Tells the client why; the process ends when the client hangs up, or shortly after.
void session_fail(const struct error *error);

// With the lock, for a client that arrives after the failure.
void session_report_failure(void);

// Without the lock: fails the session and stops the calling thread for good.
_Noreturn void session_abandon(const struct error *error);

// With the lock. hub_wait(), except that it never returns in a session that has failed.
void session_wait(int64_t spin_until_ns);

// Ends the process, which gives back every byte of RAM and VRAM. From any thread, locked or not.
_Noreturn void session_exit(int exit_status);

// Unmapping a model takes a while. Told beforehand, the supervisor makes the next client wait for that
// memory.
void session_announce_leaving(void);
void session_notify(enum lease_notice notice);

// Without the lock.
struct lease_answer session_ask(struct lease_request request);
struct lease_answer session_lease(size_t device, int64_t change_bytes);
