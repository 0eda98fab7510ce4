// The supervisor's account of memory across all sessions. Safe from any thread.
#pragma once

#include "wire/description.h"
#include "worker/experts/ledger.h"

#include <pthread.h>
#include <sys/types.h>

struct account {
    struct account *next;
    pid_t process;
    bool leaving;
    uint64_t leased_bytes[MAX_DEVICES];
    struct vram_claim vram[MAX_DEVICES];
    uint64_t baseline_bytes; // resident before it held any buffer
};

struct budget {
    pthread_mutex_t lock;
    pthread_cond_t settled;
    const struct description *description;
    uint64_t limit_bytes;
    uint64_t vram_budget_bytes; // if not 0, the buffers of GPUs are leased from RAM too
    struct account *accounts;
    struct expert_counts past_counts[MAX_DEVICES]; // of closed accounts
};

// What a session and its supervisor, two copies of one program, say about memory.
struct lease_request {
    uint64_t device;
    int64_t change_bytes; // 0 only asks
    bool about_vram;      // under --vram-budget, in place of a change
    struct vram_claim vram;
    // Unanswered, in place of all that: it is about to end; or it holds nothing, and stays only to store
    // weights.
    enum lease_notice { NOTICE_NONE, NOTICE_LEAVING, NOTICE_EMPTIED } notice;
};

struct lease_answer {
    uint64_t granted;
    uint64_t free_bytes; // for a GPU these reflect the limit alone, and the session asks the device too
    uint64_t total_bytes;
    struct vram_terms vram;
};

void budget_init(struct budget *budget, const struct description *description, uint64_t limit_bytes);
void budget_open_account(struct budget *budget, struct account *account, pid_t process);

struct lease_answer budget_lease(struct budget *budget, struct account *account,
                                 struct lease_request request);

// From here until the account is closed, requests wait for its memory to come back.
void budget_mark_leaving(struct budget *budget, struct account *account);
void budget_close_account(struct budget *budget, struct account *account);

struct budget_standing {
    uint64_t leased_bytes;
    uint64_t free_bytes; // as in a lease_answer
    uint64_t total_bytes;
    uint64_t vram_held_bytes; // these two only under --vram-budget
    struct expert_counts counts;
};

// These never wait for a session. The second adds up all devices.
struct budget_standing budget_read(struct budget *budget, size_t device);
uint64_t budget_leased_to(struct budget *budget, const struct account *account);
