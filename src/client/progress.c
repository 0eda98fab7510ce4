#include "client/progress.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "client/cluster.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define BAR_WIDTH 20

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;
static bool reporting; // the thread is alive

static struct {
    int64_t start_ns; // 0 between loads
    int64_t advanced_ns;
    struct handle_set buffers[MAX_DEVICES];
    uint64_t buffer_bytes, named_bytes, done_bytes, sent_bytes;
    bool shown;
} load;

static double in_mib(uint64_t bytes) {
    return (double)bytes / MIB;
}

static void show(bool on_terminal) {
    uint64_t total_bytes = MAX(load.buffer_bytes, load.named_bytes);
    double seconds = (double)(clock_now_ns() - load.start_ns) / SECOND_NS;
    double rate = in_mib(load.done_bytes) / seconds;
    char left[32] = "";
    if (load.done_bytes) {
        long left_seconds = (long)(in_mib(total_bytes - load.done_bytes) / rate) + 1;
        snprintf(left, sizeof left, ", %ld:%02ld left", left_seconds / 60, left_seconds % 60);
    }
    char figures[128];
    snprintf(figures, sizeof figures, "%.0f of %.0f MiB, %.1f MiB/s%s", in_mib(load.done_bytes),
             in_mib(total_bytes), rate, left);
    if (on_terminal) {
        char bar[BAR_WIDTH + 1] = "";
        memset(bar, '#', (size_t)(BAR_WIDTH * load.done_bytes / total_bytes));
        fprintf(stderr, "\rcaravan: [%-*s] %s\033[K", BAR_WIDTH, bar, figures);
    } else {
        log_line("loading: %s", figures);
    }
    load.shown = true;
}

static void *report(void *unused) {
    (void)unused;
    bool on_terminal = isatty(STDERR_FILENO);
    int64_t period_ns = on_terminal ? 250 * MILLISECOND_NS : 3 * SECOND_NS;
    pthread_mutex_lock(&lock);
    for (int64_t due_ns = 0; load.start_ns && !cluster.failed;) {
        due_ns = MAX(due_ns, load.start_ns + MAX(period_ns, SECOND_NS));
        condition_wait_until(&ended, &lock, due_ns);
        if (!load.start_ns || clock_now_ns() < due_ns) continue;
        if (load.done_bytes < load.named_bytes) show(on_terminal);
        due_ns = clock_now_ns() + period_ns;
    }
    reporting = false;
    pthread_mutex_unlock(&lock);
    return NULL;
}

void progress_expect(unsigned rank, uint64_t buffer, uint64_t buffer_bytes, uint64_t bytes) {
    pthread_mutex_lock(&lock);
    if (!load.start_ns) load.start_ns = clock_now_ns();
    if (!handle_set_has(&load.buffers[rank], buffer)) load.buffer_bytes += buffer_bytes;
    handle_set_put(&load.buffers[rank], buffer, true);
    load.named_bytes += bytes;
    if (!reporting) thread_start(report, NULL);
    reporting = true;
    pthread_mutex_unlock(&lock);
}

void progress_advance(uint64_t bytes, bool sent) {
    pthread_mutex_lock(&lock);
    load.done_bytes += bytes;
    if (sent) load.sent_bytes += bytes;
    load.advanced_ns = clock_now_ns();
    pthread_mutex_unlock(&lock);
}

void progress_finish(void) {
    pthread_mutex_lock(&lock);
    if (load.shown && isatty(STDERR_FILENO)) fputs("\r\033[K", stderr);
    if ((load.shown || log_debug_enabled()) && load.done_bytes == load.named_bytes) {
        log_line("loaded %.0f MiB in %.1f s, of which %.0f MiB had to be sent", in_mib(load.done_bytes),
                 (double)(load.advanced_ns - load.start_ns) / SECOND_NS, in_mib(load.sent_bytes));
    }
    memset(&load, 0, sizeof load);
    pthread_cond_signal(&ended);
    pthread_mutex_unlock(&lock);
}
