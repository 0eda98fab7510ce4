// The only header that knows ggml's internals. Packages of ggml do not install the headers that define a
// backend's tables and the graph, so their memory layout is declared here, for backend API versions 2
// (from ggml 0.12) and 3. Member order is the contract; ggml_abi_check() tests it against the loaded library.
#pragma once

#include "base/status.h"

#include <ggml-backend.h>
#include <ggml.h>

// The build defines it for headers of a later version.
#ifndef GGML_ABI_VERSION
#define GGML_ABI_VERSION 2
#endif

// A strided copy moves `rows` pieces of `size` bytes.
#define GGML_ABI_ROWS size_t offset, size_t size, size_t rows, size_t tensor_stride, size_t host_stride

struct ggml_backend_buffer_type {
    struct buffer_type_methods {
        const char *(*name)(ggml_backend_buffer_type_t);
        ggml_backend_buffer_t (*allocate)(ggml_backend_buffer_type_t, size_t);
#if GGML_ABI_VERSION >= 3
        ggml_backend_buffer_t (*allocate_tensors)(ggml_backend_buffer_type_t, struct ggml_tensor **, int);
#endif
        size_t (*alignment)(ggml_backend_buffer_type_t);
        size_t (*max_size)(ggml_backend_buffer_type_t);
        size_t (*alloc_size)(ggml_backend_buffer_type_t, const struct ggml_tensor *);
#if GGML_ABI_VERSION >= 3
        size_t (*alloc_size_of_tensors)(ggml_backend_buffer_type_t, struct ggml_tensor **, int);
#endif
        bool (*is_host)(ggml_backend_buffer_type_t);
    } methods;
    ggml_backend_dev_t device;
    void *context;
};

struct ggml_backend_buffer {
    struct buffer_methods {
        void (*release)(ggml_backend_buffer_t);
        void *(*base)(ggml_backend_buffer_t);
        enum ggml_status (*init_tensor)(ggml_backend_buffer_t, struct ggml_tensor *);
        void (*fill)(ggml_backend_buffer_t, struct ggml_tensor *, uint8_t value, size_t offset, size_t size);
        void (*write)(ggml_backend_buffer_t, struct ggml_tensor *, const void *, size_t offset, size_t size);
        void (*read)(ggml_backend_buffer_t, const struct ggml_tensor *, void *, size_t offset, size_t size);
        void (*write_rows)(ggml_backend_buffer_t, struct ggml_tensor *, const void *, GGML_ABI_ROWS);
        void (*read_rows)(ggml_backend_buffer_t, const struct ggml_tensor *, void *, GGML_ABI_ROWS);
        bool (*copy)(ggml_backend_buffer_t, const struct ggml_tensor *from, struct ggml_tensor *to);
        void (*clear)(ggml_backend_buffer_t, uint8_t value);
        void (*reset)(ggml_backend_buffer_t);
    } methods;
    ggml_backend_buffer_type_t type;
    void *context;
    size_t size;
    enum ggml_backend_buffer_usage usage;
};

// Exported by libggml-base, which also frees the result.
GGML_API ggml_backend_buffer_t ggml_backend_buffer_init(ggml_backend_buffer_type_t type,
                                                        struct buffer_methods methods, void *context,
                                                        size_t size);

struct ggml_backend {
    ggml_guid_t guid;
    struct backend_methods {
        const char *(*name)(ggml_backend_t);
        void (*release)(ggml_backend_t);
        void (*write)(ggml_backend_t, struct ggml_tensor *, const void *, size_t offset, size_t size);
        void (*read)(ggml_backend_t, const struct ggml_tensor *, void *, size_t offset, size_t size);
        void (*write_rows)(ggml_backend_t, struct ggml_tensor *, const void *, GGML_ABI_ROWS);
        void (*read_rows)(ggml_backend_t, const struct ggml_tensor *, void *, GGML_ABI_ROWS);
        bool (*copy)(ggml_backend_t, ggml_backend_t, const struct ggml_tensor *from, struct ggml_tensor *to);
        void (*synchronize)(ggml_backend_t);
        ggml_backend_graph_plan_t (*plan_create)(ggml_backend_t, const struct ggml_cgraph *);
        void (*plan_free)(ggml_backend_t, ggml_backend_graph_plan_t);
        void (*plan_update)(ggml_backend_t, ggml_backend_graph_plan_t, const struct ggml_cgraph *);
        enum ggml_status (*plan_compute)(ggml_backend_t, ggml_backend_graph_plan_t);
        enum ggml_status (*compute)(ggml_backend_t, struct ggml_cgraph *);
        void (*event_record)(ggml_backend_t, ggml_backend_event_t);
        void (*event_wait)(ggml_backend_t, ggml_backend_event_t);
        void (*optimize)(void); // its parameters differ between versions; Caravan neither has nor calls one
    } methods;
    ggml_backend_dev_t device;
    void *context;
};

struct ggml_backend_event {
    ggml_backend_dev_t device;
    void *context;
};

struct ggml_backend_device {
    struct device_methods {
        const char *(*name)(ggml_backend_dev_t);
        const char *(*description)(ggml_backend_dev_t);
        void (*memory)(ggml_backend_dev_t, size_t *free_bytes, size_t *total_bytes);
        enum ggml_backend_dev_type (*kind)(ggml_backend_dev_t);
        void (*properties)(ggml_backend_dev_t, struct ggml_backend_dev_props *);
        ggml_backend_t (*open)(ggml_backend_dev_t, const char *parameters);
        ggml_backend_buffer_type_t (*buffer_type)(ggml_backend_dev_t);
        ggml_backend_buffer_type_t (*host_buffer_type)(ggml_backend_dev_t);
        ggml_backend_buffer_t (*wrap_host_memory)(ggml_backend_dev_t, void *, size_t, size_t);
        bool (*supports_op)(ggml_backend_dev_t, const struct ggml_tensor *);
        bool (*supports_buffer_type)(ggml_backend_dev_t, ggml_backend_buffer_type_t);
        bool (*wants_op)(ggml_backend_dev_t, const struct ggml_tensor *);
        ggml_backend_event_t (*event_new)(ggml_backend_dev_t);
        void (*event_free)(ggml_backend_dev_t, ggml_backend_event_t);
        void (*event_synchronize)(ggml_backend_dev_t, ggml_backend_event_t);
    } methods;
    ggml_backend_reg_t registry;
    void *context;
};

struct ggml_backend_reg {
    int api_version;
    struct registry_methods {
        const char *(*name)(ggml_backend_reg_t);
        size_t (*device_count)(ggml_backend_reg_t);
        ggml_backend_dev_t (*device)(ggml_backend_reg_t, size_t index);
        void *(*function)(ggml_backend_reg_t, const char *name);
    } methods;
    void *context;
};

// What ggml calls in a plugin.
__attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init(void);

struct ggml_cgraph {
    int capacity;
    int node_count;
    int leaf_count;
    struct ggml_tensor **nodes;
    struct ggml_tensor **gradients;
    struct ggml_tensor **gradient_sums;
    struct ggml_tensor **leaves;
    int32_t *use_counts; // indexed like `visited.keys`
    struct {
        size_t size;
        uint32_t *occupied; // one bit per slot
        struct ggml_tensor **keys;
    } visited;
    int order;
    uint64_t uid; // two graphs with the same non-zero uid are the same graph
};

// How many nodes of the whole graph read `tensor`, also when `graph` is a slice of it. 0 if unknown.
int32_t graph_use_count(const struct ggml_cgraph *graph, const struct ggml_tensor *tensor);

// Whether this many nodes read the tensor, and nothing else does.
static inline bool tensor_is_private(const struct ggml_cgraph *graph, const struct ggml_tensor *tensor,
                                     int32_t use_count) {
    return graph_use_count(graph, tensor) == use_count && !(tensor->flags & GGML_TENSOR_FLAG_OUTPUT);
}

// For a graph from ggml_new_graph_custom() whose nodes were listed by hand.
void graph_set_use_count(struct ggml_cgraph *graph, struct ggml_tensor *tensor, int32_t count);

// Nodes [first, first + count) of `graph`, sharing its storage and use counts.
struct ggml_cgraph graph_slice(const struct ggml_cgraph *graph, int first, int count);

// Ops that only describe memory: there is nothing to compute.
static inline bool op_is_layout_only(enum ggml_op op) {
    return op == GGML_OP_NONE || op == GGML_OP_VIEW || op == GGML_OP_RESHAPE || op == GGML_OP_PERMUTE ||
           op == GGML_OP_TRANSPOSE;
}

static inline bool node_computes(const struct ggml_tensor *node) {
    return !op_is_layout_only(node->op) && (node->flags & GGML_TENSOR_FLAG_COMPUTE) && !ggml_is_empty(node);
}

// Later versions of llama.cpp map the model's file only if every device allows it.
static inline void device_allow_mmap(struct ggml_backend_dev_props *properties) {
#ifdef GGML_HAS_MMAP_SUPPORT
    properties->caps.mmap_support = true;
#else
    (void)properties;
#endif
}

// Fails with the cause if the loaded ggml's layouts or op list differ from those compiled in.
MUST_CHECK status ggml_abi_check(struct error *error);
