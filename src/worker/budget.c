#include "worker/budget.h"

#include "base/clock.h"
#include "base/host.h"
#include "base/thread.h"

// RAM that is never leased: a session needs it for queues, graphs and scratch.
#define HEADROOM_BYTES (64 * MIB)

#define LEAVING_TIMEOUT_NS (10 * SECOND_NS)

void budget_init(struct budget *budget, const struct description *description, uint64_t limit_bytes) {
    *budget = (struct budget){.description = description, .limit_bytes = limit_bytes};
    pthread_mutex_init(&budget->lock, NULL);
    pthread_cond_init(&budget->settled, NULL);
}

void budget_open_account(struct budget *budget, struct account *account, pid_t process) {
    pthread_mutex_lock(&budget->lock);
    *account = (struct account){.next = budget->accounts, .process = process};
    budget->accounts = account;
    pthread_mutex_unlock(&budget->lock);
}

static bool anyone_leaving(const struct budget *budget) {
    for (const struct account *account = budget->accounts; account; account = account->next) {
        if (account->leaving) return true;
    }
    return false;
}

static bool leases_ram(const struct budget *budget, size_t device) {
    return budget->description->devices[device].is_cpu || budget->vram_budget_bytes;
}

static uint64_t leased_ram(const struct budget *budget, const struct account *account) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < budget->description->device_count; i++) {
        if (leases_ram(budget, i)) bytes += account->leased_bytes[i];
    }
    return bytes;
}

// The system counts memory once it is touched, so what was leased and not touched yet still looks available.
static uint64_t untouched_ram(const struct budget *budget) {
    uint64_t bytes = 0;
    for (const struct account *account = budget->accounts; account; account = account->next) {
        uint64_t leased = leased_ram(budget, account);
        if (leased)
            bytes += less(leased, less(host_resident_bytes(account->process), account->baseline_bytes));
    }
    return bytes;
}

static struct lease_answer standing(const struct budget *budget, size_t device) {
    struct lease_answer answer = {.free_bytes = budget->limit_bytes, .total_bytes = budget->limit_bytes};
    for (const struct account *account = budget->accounts; account; account = account->next) {
        answer.free_bytes = less(answer.free_bytes, account->leased_bytes[device]);
    }
    if (!leases_ram(budget, device)) return answer;
    // In this order, a page touched between the two readings counts twice rather than not at all.
    uint64_t spoken_for = untouched_ram(budget) + HEADROOM_BYTES;
    struct host_memory host = host_memory_read();
    answer.free_bytes = MIN(answer.free_bytes, less(host.available_bytes, spoken_for));
    answer.total_bytes = MIN(answer.total_bytes, host.total_bytes);
    return answer;
}

static struct vram_terms settle_vram(struct budget *budget, struct account *own,
                                     struct lease_request request) {
    struct writer others = {0};
    for (const struct account *account = budget->accounts; account; account = account->next) {
        if (account != own) write_bytes(&others, &account->vram[request.device], sizeof request.vram);
    }
    struct vram_terms terms =
        ledger_settle(budget->vram_budget_bytes, (const struct vram_claim *)others.data,
                      others.size / sizeof request.vram, &own->vram[request.device], request.vram);
    writer_free(&others);
    return terms;
}

struct lease_answer budget_lease(struct budget *budget, struct account *account,
                                 struct lease_request request) {
    struct lease_answer answer = {0};
    if (request.device >= budget->description->device_count) return answer;
    pthread_mutex_lock(&budget->lock);
    if (request.about_vram) {
        answer = (struct lease_answer){.granted = true, .vram = settle_vram(budget, account, request)};
    } else if (request.change_bytes < 0) {
        uint64_t *leased = &account->leased_bytes[request.device];
        *leased = less(*leased, -(uint64_t)request.change_bytes);
    } else {
        int64_t deadline_ns = clock_now_ns() + LEAVING_TIMEOUT_NS;
        while (anyone_leaving(budget) && clock_now_ns() < deadline_ns) {
            condition_wait_until(&budget->settled, &budget->lock, deadline_ns);
        }
        answer = standing(budget, request.device);
        answer.granted = request.change_bytes && (uint64_t)request.change_bytes <= answer.free_bytes;
    }
    if (answer.granted) {
        if (!leased_ram(budget, account)) account->baseline_bytes = host_resident_bytes(account->process);
        account->leased_bytes[request.device] += (uint64_t)request.change_bytes;
    }
    pthread_mutex_unlock(&budget->lock);
    return answer;
}

void budget_mark_leaving(struct budget *budget, struct account *account) {
    pthread_mutex_lock(&budget->lock);
    account->leaving = true;
    pthread_mutex_unlock(&budget->lock);
}

static void add_counts(struct expert_counts *sum, struct expert_counts counts) {
    sum->choices += counts.choices;
    sum->hits += counts.hits;
    sum->loads += counts.loads;
}

void budget_close_account(struct budget *budget, struct account *account) {
    pthread_mutex_lock(&budget->lock);
    struct account **place = &budget->accounts;
    while (*place != account) place = &(*place)->next;
    *place = account->next;
    for (size_t i = 0; i < MAX_DEVICES; i++) add_counts(&budget->past_counts[i], account->vram[i].counts);
    pthread_cond_broadcast(&budget->settled);
    pthread_mutex_unlock(&budget->lock);
}

struct budget_standing budget_read(struct budget *budget, size_t device) {
    pthread_mutex_lock(&budget->lock);
    struct lease_answer memory = standing(budget, device);
    struct budget_standing result = {.free_bytes = memory.free_bytes,
                                     .total_bytes = memory.total_bytes,
                                     .counts = budget->past_counts[device]};
    for (const struct account *account = budget->accounts; account; account = account->next) {
        result.leased_bytes += account->leased_bytes[device];
        result.vram_held_bytes += account->vram[device].held_bytes;
        add_counts(&result.counts, account->vram[device].counts);
    }
    pthread_mutex_unlock(&budget->lock);
    return result;
}

uint64_t budget_leased_to(struct budget *budget, const struct account *account) {
    uint64_t bytes = 0;
    pthread_mutex_lock(&budget->lock);
    for (size_t i = 0; i < budget->description->device_count; i++) bytes += account->leased_bytes[i];
    pthread_mutex_unlock(&budget->lock);
    return bytes;
}
