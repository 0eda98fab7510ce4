// How fast each device is at the work of one model, and how fast each link.
#pragma once

#include "cluster/members.h"
#include "cluster/model_shape.h"

// In a table of links, the place of the machine that runs llama.cpp.
#define CLIENT MAX_DEVICES

enum phase { PHASE_GENERATION, PHASE_PROMPT, PHASE_COUNT };

struct device_facts {
    size_t worker;    // among the members
    unsigned machine; // equal for devices on one machine
    bool is_on_this_machine;
    bool has_vram_budget; // its memory is RAM, of which it keeps a part on the GPU
    struct device_description description;

    // Measured:
    bool shares_ram; // a GPU of this machine that is integrated or has a budget
    double free_bytes;
    double bytes_per_second; // 0 if it had too little memory to be measured
    double multiply_adds_per_second;
    double layer_seconds; // what a generated token spends in a layer besides reading its weights
    double crowding[PHASE_COUNT][MAX_DEVICES]; // how much longer it takes while another works: 1 is twice
};

struct link_facts {
    char transport[32];
    double seconds; // one way
    double bytes_per_second;
};

struct measurements {
    size_t device_count;
    struct device_facts devices[MAX_DEVICES];
    struct link_facts links[MAX_DEVICES + 1][MAX_DEVICES + 1]; // symmetric
};

struct measuring {
    struct members members;
    struct layer_sample sample;
    unsigned layer_count;
    uint64_t batch;
    uint64_t micro_batch;
    struct measurements measurements;
};

// Fills in the measured facts of the members' devices, which are listed in order. Devices past the most that
// ggml takes are dropped. No part of the model leaves this machine.
MUST_CHECK status measurements_take(struct measuring *measuring, struct error *error);

// The plugin serves one list of workers and ends its process when one fails, so it runs in a child.
#define ROLE_MEASURE "internal-measure"
int measurements_main(void);
