#include "link/spool.h"

#include "wire/limits.h"

#include <stdlib.h>

// A block that holds this much takes no further message.
#define FULL_BYTES (64 * KIB)

#define MAX_SPARES 16

// A block that one large message stretched past this is not reused.
#define MAX_SPARE_BYTES (4 * CHUNK_BYTES)

struct spool_block {
    struct spool_block *next;
    uint64_t start;
    struct writer bytes;
};

static uint64_t block_end(const struct spool_block *block) {
    return block->start + block->bytes.size;
}

static void free_blocks(struct spool_block *block) {
    for (struct spool_block *next = NULL; block; block = next) {
        next = block->next;
        writer_free(&block->bytes);
        free(block);
    }
}

uint64_t spool_end(const struct spool *spool) {
    return spool->last ? block_end(spool->last) : spool->released;
}

// The spare that was used last is the likeliest to be in the cache.
struct writer *spool_tail(struct spool *spool) {
    if (spool->last && spool->last->bytes.size < FULL_BYTES) return &spool->last->bytes;
    struct spool_block *block = spool->spares;
    if (block) {
        spool->spares = block->next;
        spool->spare_count--;
    } else {
        block = alloc_zeroed(1, sizeof *block);
    }
    block->next = NULL;
    block->start = spool_end(spool);
    block->bytes.size = 0;
    *(spool->last ? &spool->last->next : &spool->first) = block;
    spool->last = block;
    if (!spool->sending) spool->sending = block;
    return &block->bytes;
}

const uint8_t *spool_unsent(struct spool *spool, uint64_t limit, size_t *size) {
    *size = 0;
    if (spool->sent >= MIN(limit, spool_end(spool))) return NULL;
    while (spool->sent >= block_end(spool->sending)) spool->sending = spool->sending->next;
    *size = MIN(limit, block_end(spool->sending)) - spool->sent;
    return spool->sending->bytes.data + (spool->sent - spool->sending->start);
}

void spool_release(struct spool *spool, uint64_t position) {
    spool->released = MAX(spool->released, position);
    while (spool->first && block_end(spool->first) <= spool->released) {
        struct spool_block *block = spool->first;
        spool->first = block->next;
        if (spool->sending == block) spool->sending = block->next;
        if (spool->last == block) spool->last = NULL;
        if (spool->spare_count < MAX_SPARES && block->bytes.capacity <= MAX_SPARE_BYTES) {
            block->next = spool->spares;
            spool->spares = block;
            spool->spare_count++;
        } else {
            block->next = NULL;
            free_blocks(block);
        }
    }
}

void spool_rewind(struct spool *spool) {
    spool->sent = spool->released;
    spool->sending = spool->first;
}

void spool_trim(struct spool *spool) {
    free_blocks(spool->spares);
    spool->spares = NULL;
    spool->spare_count = 0;
}

void spool_free(struct spool *spool) {
    spool_trim(spool);
    free_blocks(spool->first);
}
