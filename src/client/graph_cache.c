#include "client/graph_cache.h"

#include "client/stream.h"

#include <string.h>

// A kept tensor costs a worker about 700 bytes. This many are kept beyond room for a few of the largest
// graph.
#define SPARE_TENSORS 16384
#define LARGEST_GRAPHS_KEPT 3

_Static_assert(SPARE_TENSORS + LARGEST_GRAPHS_KEPT * MAX_GRAPH_TENSORS <= MAX_KEPT_TENSORS,
               "a worker would refuse");

static void forget(struct graph_cache *cache, struct cached_graph *entry) {
    cache->tensor_count -= entry->flat.count;
    flat_graph_free(&entry->flat);
    *entry = (struct cached_graph){0};
}

void graph_cache_drop_users(struct graph_cache *cache, uint64_t buffer) {
    for (size_t i = 0; i < cache->slots_in_use; i++) {
        if (flat_graph_uses_buffer(&cache->slots[i].flat, buffer)) forget(cache, &cache->slots[i]);
    }
}

static struct cached_graph *find_by_uid(struct graph_cache *cache, uint64_t uid) {
    for (size_t i = 0; uid && i < cache->slots_in_use; i++) {
        if (cache->slots[i].uid == uid) return &cache->slots[i];
    }
    return NULL;
}

static struct cached_graph *find_equal(struct graph_cache *cache, const struct flat_graph *flat,
                                       uint64_t hash) {
    for (size_t i = 0; i < cache->slots_in_use; i++) {
        struct cached_graph *entry = &cache->slots[i];
        if (entry->hash == hash && entry->flat.count == flat->count &&
            !flat_graph_distance(&entry->flat, flat, 1))
            return entry;
    }
    return NULL;
}

// NULL if the graph is closer to nothing, in which about a third of its words differ.
static struct cached_graph *find_nearest(struct graph_cache *cache, const struct flat_graph *flat) {
    struct cached_graph *nearest = NULL;
    size_t least = flat->count * RECORD_WORDS / 3;
    for (size_t i = 0; i < cache->slots_in_use; i++) {
        if (cache->slots[i].flat.count != flat->count) continue;
        size_t distance = flat_graph_distance(&cache->slots[i].flat, flat, least);
        if (distance >= least) continue;
        nearest = &cache->slots[i];
        least = distance;
    }
    return nearest;
}

// Returns a free slot, after dropping what must go to keep `count` more tensors. `base` stays.
static struct cached_graph *make_room(struct remote_device *device, size_t count,
                                      const struct cached_graph *base) {
    struct graph_cache *cache = &device->graphs;
    cache->largest_count = MAX(cache->largest_count, count);
    for (;;) {
        struct cached_graph *vacant = NULL;
        struct cached_graph *oldest = NULL;
        for (size_t i = MIN(cache->slots_in_use + 1, MAX_KEPT_GRAPHS); i-- > 0;) {
            struct cached_graph *entry = &cache->slots[i];
            if (!entry->flat.count) {
                vacant = entry;
            } else if (entry != base && (!oldest || entry->last_run < oldest->last_run)) {
                oldest = entry;
            }
        }
        bool fits = cache->tensor_count + count <= SPARE_TENSORS + LARGEST_GRAPHS_KEPT * cache->largest_count;
        if (!oldest || (vacant && fits)) return vacant;
        stream_send(device,
                    (struct message){.type = MESSAGE_DROP, .kept = {(uint64_t)(oldest - cache->slots)}});
        forget(cache, oldest);
    }
}

static struct cached_graph *send_graph(struct remote_device *device, const struct flat_graph *flat,
                                       uint64_t hash) {
    struct graph_cache *cache = &device->graphs;
    const struct cached_graph *base = find_nearest(cache, flat);
    struct cached_graph *entry = make_room(device, flat->count, base);
    size_t slot = (size_t)(entry - cache->slots);
    device->scratch.size = 0;
    flat_graph_encode(flat, base ? &base->flat : NULL, &device->scratch);
    stream_send(device,
                (struct message){.type = MESSAGE_GRAPH,
                                 .graph = {slot, base ? (uint64_t)(base - cache->slots) + 1 : 0, flat->count},
                                 .payload = device->scratch.data,
                                 .payload_size = device->scratch.size});
    cache->slots[slot] = (struct cached_graph){.flat = flat_graph_copy(flat), .hash = hash};
    cache->slots_in_use = MAX(cache->slots_in_use, slot + 1);
    cache->tensor_count += flat->count;
    for (size_t i = 0; i < flat->count; i++)
        handle_set_put(&device->graphed_handles, flat->records[i].at.buffer, true);
    return &cache->slots[slot];
}

status graph_cache_run(struct remote_device *device, const struct ggml_cgraph *graph, struct error *error) {
    struct graph_cache *cache = &device->graphs;
    struct cached_graph *entry = find_by_uid(cache, graph->uid);
    if (!entry) {
        TRY(flatten_graph(&device->flattener, graph, error));
        const struct flat_graph *flat = &device->flattener.graph;
        if (!flat->count) return STATUS_OK;
        uint64_t hash = hash_words(flat_graph_words(flat), flat->count * RECORD_WORDS);
        entry = find_equal(cache, flat, hash);
        if (!entry) entry = send_graph(device, flat, hash);
    }
    entry->uid = graph->uid;
    entry->last_run = ++cache->runs;
    stream_send(device, (struct message){.type = MESSAGE_RUN, .kept = {(uint64_t)(entry - cache->slots)}});
    return STATUS_OK;
}
