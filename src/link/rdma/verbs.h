// The verbs library, loaded at run time so that one binary runs with or without it. Posting and polling are
// inline functions of its header and need no entry here.
#pragma once

#include "base/status.h"

#include <infiniband/verbs.h>

// The header may hide a function behind a macro of its name, which members called without the prefix escape.
#define VERBS(X)                                                                                             \
    X(get_device_list)                                                                                       \
    X(free_device_list)                                                                                      \
    X(get_device_name)                                                                                       \
    X(open_device)                                                                                           \
    X(close_device)                                                                                          \
    X(query_device)                                                                                          \
    X(query_gid)                                                                                             \
    X(alloc_pd)                                                                                              \
    X(dealloc_pd)                                                                                            \
    X(create_cq)                                                                                             \
    X(destroy_cq)                                                                                            \
    X(create_qp)                                                                                             \
    X(modify_qp)                                                                                             \
    X(destroy_qp)                                                                                            \
    X(reg_mr)                                                                                                \
    X(dereg_mr)

// All of these or none: a library without completion events is polled on a timer.
#define EVENT_VERBS(X) X(create_comp_channel) X(destroy_comp_channel) X(get_cq_event) X(ack_cq_events)

#define VERBS_MEMBER(name) __typeof__(ibv_##name) *(name);

struct verbs {
    VERBS(VERBS_MEMBER)
    EVENT_VERBS(VERBS_MEMBER)
    // Fills the fields that every version has; zero the rest first.
    int (*query_port)(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attributes);
    // NULL in an old library.
    struct ibv_mr *(*reg_mr_iova)(struct ibv_pd *domain, void *bytes, size_t size, uint64_t iova, int access);
};

extern struct verbs verbs;

// Fills the table once, from CARAVAN_VERBS_LIBRARY or the system's library.
MUST_CHECK status verbs_load(struct error *error);

// "cannot ACTION: ..." for an errno, naming the limit on locked memory where that may be the cause.
MUST_CHECK status verbs_failure(const char *action, int failure, struct error *error);
