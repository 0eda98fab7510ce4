// What a worker tells an authenticated client about itself, and what it takes to reach one of its sessions.
#pragma once

#include "base/status.h"
#include "wire/limits.h"
#include "wire/preamble.h"
#include "wire/vocabulary.h"

#define KEY_BYTES 32
#define HOST_BYTES 256

struct key {
    uint8_t bytes[KEY_BYTES];
};

struct address {
    char host[HOST_BYTES]; // a name or a numeric address, without brackets
    uint16_t port;
};

// The ways to reach a worker.
struct whereabouts {
    char local_name[64]; // its socket for processes on the same machine; "" if it has none
    size_t address_count;
    struct address addresses[MAX_ANNOUNCED_ADDRESSES];
};

struct device_description {
    char name[64];
    char description[128];
    bool is_cpu;
    bool pads_tensors; // a tensor may need more than ggml_nbytes()
    uint64_t alignment;
    uint64_t max_buffer_bytes;
    uint64_t total_bytes;
};

struct description {
    uint8_t instance[SESSION_ID_BYTES]; // random, new at each start
    char ggml_version[32];
    size_t device_count;
    struct device_description devices[MAX_DEVICES];
    struct whereabouts whereabouts;
    struct vocabulary vocabulary; // filled by decoding; encoding lists the loaded ggml's names
};

void description_encode(const struct description *description, struct writer *writer);
MUST_CHECK status description_decode(const uint8_t *bytes, size_t size, struct description *description,
                                     struct error *error);

// Admits its holder to one session.
struct ticket {
    uint8_t session[SESSION_ID_BYTES];
    struct key key;
    struct whereabouts whereabouts;
};

void ticket_encode(const struct ticket *ticket, struct writer *writer);
MUST_CHECK status ticket_decode(const uint8_t *bytes, size_t size, struct ticket *ticket,
                                struct error *error);
