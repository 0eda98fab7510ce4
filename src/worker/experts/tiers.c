#include "worker/experts/tiers.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "worker/experts/banks.h"
#include "worker/experts/placement.h"
#include "worker/experts/plan.h"
#include "worker/session.h"

#include <inttypes.h>
#include <unistd.h>

// How soon an idle session makes room for another.
#define TEND_NS (100 * MILLISECOND_NS)

void tiers_tend(struct tiers *tiers) {
    int64_t now_ns = clock_now_ns();
    if (now_ns - tiers->tended_ns < TEND_NS) return;
    tiers->tended_ns = now_ns;
    vram_confer(&tiers->vram);
    if (log_debug_enabled()) tiers_log_counts(tiers);
    banks_shrink(tiers);
    placement_reconsider(tiers);
    tiered_plans_expire(tiers, now_ns);
}

static void *tend_while_idle(void *argument) {
    struct tiers *tiers = argument;
    for (;;) {
        usleep(TEND_NS / MICROSECOND_NS);
        pthread_mutex_lock(&tiers->device->lock);
        if (tiers->vram.has_looked) tiers_tend(tiers);
        pthread_mutex_unlock(&tiers->device->lock);
    }
    return NULL;
}

status tiers_open(struct device *device, struct tiers **tiers, struct error *error) {
    struct engine *engine = NULL;
    TRY(engine_create(&(struct engine_options){.thread_count = session.config.thread_count}, &engine, error));
    *tiers = alloc_zeroed(1, sizeof **tiers);
    **tiers = (struct tiers){.device = device, .engine = engine, .vram.device = device};
    thread_start(tend_while_idle, *tiers);
    return STATUS_OK;
}

void tiers_log_counts(struct tiers *tiers) {
    struct expert_counts now = tiers->vram.counts;
    struct expert_counts then = tiers->logged;
    if (now.choices == then.choices) return;
    tiers->logged = now;
    uint64_t choices = now.choices - then.choices;
    log_line("%s computed %.1f%% of the %" PRIu64 " expert choices of %s; %" PRIu64
             " experts were copied to it, and it has room for %.1f%% of them",
             tiers->device->description->name, 100.0 * (double)(now.hits - then.hits) / (double)choices,
             choices, session.client_name.text, now.loads - then.loads, 100 * tiers->slot_fraction);
}

void tiers_log_all_counts(void) {
    for (size_t i = 0; i < MAX_DEVICES; i++) {
        const struct device *device = open_devices_by_index[i];
        if (device && device->tiers) tiers_log_counts(device->tiers);
    }
}
