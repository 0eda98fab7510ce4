// Runs llama-server on a plan, and again on a new plan whenever a worker is lost or it aborts.
#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/plugin_extras.h"
#include "cli/plan.h"
#include "cluster/launch.h"
#include "cluster/plan_command.h"
#include "cluster/plan_report.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define RETRY_SECONDS 2
#define MAX_RETRY_SECONDS 30

// A fault that comes back this often, this soon, with no worker gone, is not one that planning cures.
#define MAX_RELAPSES 3
#define RELAPSE_NS (60 * SECOND_NS)

static const int stop_signals[] = {SIGINT, SIGTERM, SIGHUP};
static volatile sig_atomic_t server_process;
static volatile sig_atomic_t is_stopping;

// A terminal sends Ctrl-C to llama-server too, which takes a second signal as an order to end uncleanly.
static void stop(int number, siginfo_t *facts, void *context) {
    (void)context;
    if (!server_process) _Exit(128 + number); // this machine's workers follow by themselves
    is_stopping = 1;
    if (number != SIGINT || facts->si_pid) kill(server_process, SIGTERM);
}

static void catch_signals(sigset_t *caught) {
    sigemptyset(caught);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        struct sigaction action;
        sigaction(stop_signals[i], NULL, &action);
        if (action.sa_handler == SIG_IGN) continue; // as under nohup
        action = (struct sigaction){.sa_sigaction = stop, .sa_flags = SA_SIGINFO | SA_RESTART};
        sigaction(stop_signals[i], &action, NULL);
        sigaddset(caught, stop_signals[i]);
    }
}

// `*exit_status` is as a shell's.
static status run_server(const struct plan *plan, bool is_restart, const sigset_t *caught, int *exit_status,
                         struct error *error) {
    struct seating seating = seating_of(&plan->fleet, &plan->chosen.placement, false);
    struct words command = {0};
    plan_add_server(plan, &seating, &command);
    // The hub may be slow to answer, or have a newer model than the one that was planned for.
    if (is_restart && plan->order->is_from_hub) words_add(&command, "--offline");
    if (plan->order->options.projector) setenv(PROJECTOR_VARIABLE, seating.names[0], 1);
    setenv(LOSS_VARIABLE, "1", 1);
    pid_t process = 0;
    sigprocmask(SIG_BLOCK, caught, NULL);
    status result =
        launch_spawn(&seating.members, (const char *const *)command.items, -1, -1, &process, error);
    if (result == STATUS_OK) server_process = process;
    sigprocmask(SIG_UNBLOCK, caught, NULL);
    words_free(&command);
    TRY(result);
    int wait_status = 0;
    while (waitpid(process, &wait_status, 0) < 0 && errno == EINTR) continue;
    server_process = 0;
    *exit_status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
    return STATUS_OK;
}

// The survivors may be too few, so this lasts until enough workers are back.
static void plan_again(struct plan *plan, const struct order *order) {
    status reported = STATUS_OK;
    struct error error;
    for (unsigned failures = 0;; failures++) {
        status result = plan_make(plan, order, failures ? ABSENCE_IS_KNOWN : ABSENCE_IS_LOGGED, &error);
        if (result == STATUS_OK) return;
        if (result != reported) log_line("%s; waiting for workers", error.text);
        reported = result;
        sleep(MIN(RETRY_SECONDS * (1 + failures / 10), MAX_RETRY_SECONDS));
    }
}

static status serve(struct plan *plan, const struct order *order, int *exit_status, struct error *error) {
    sigset_t caught;
    catch_signals(&caught);
    TRY(plan_make(plan, order, ABSENCE_FAILS, error));
    unsigned relapses = 0;
    for (bool is_restart = false;; is_restart = true) {
        plan_print(plan, stderr);
        fputc('\n', stderr);
        int64_t start_ns = clock_now_ns();
        TRY(run_server(plan, is_restart, &caught, exit_status, error));
        bool was_brief = clock_now_ns() - start_ns < RELAPSE_NS;
        // Options that worked once are not at fault, but memory may have gone since it was measured.
        bool lacked_memory = *exit_status == 1 && is_restart && was_brief;
        // Under a tensor split ggml aborts once it has built some thousands of graphs.
        bool aborted = *exit_status == 128 + SIGABRT;
        bool is_curable = *exit_status == LOSS_STATUS || lacked_memory || aborted;
        if (is_stopping || !is_curable) return STATUS_OK;
        size_t device_count = plan->problem.measurements->device_count;
        log_line(aborted ? "llama-server aborted; planning again"
                         : "planning again, over the workers that are left");
        plan_again(plan, order);
        relapses = was_brief && plan->problem.measurements->device_count >= device_count ? relapses + 1 : 0;
        if (relapses == MAX_RELAPSES) {
            return FAIL(error, STATUS_SYSTEM,
                        "the model failed %d times in a row on workers that still answer; "
                        "its log or theirs may say why",
                        MAX_RELAPSES);
        }
    }
}

static status run(int count, char **arguments, struct error *error) {
    static struct order order;
    static struct plan plan;
    int exit_status = 0;
    TRY(order_read(&serve_command, count, arguments, &order, NULL, error));
    status result = serve(&plan, &order, &exit_status, error);
    plan_release(&plan);
    if (result == STATUS_OK && exit_status) exit(exit_status);
    return result;
}

const struct command serve_command = {
    .name = "serve",
    .summary = "plan, then serve a model with an OpenAI endpoint and a chat page",
    .help = "usage: caravan serve MODEL [--rpc HOST:PORT,..] [-- LLAMA_SERVER_OPTION..]\n\n"
            "Plans as `caravan plan` does, and runs llama-server, by default at http://127.0.0.1:8080.\n"
            "When a worker is lost, requests under way fail, and it starts again on the workers that are "
            "left.\n" //
    PLAN_OPTIONS_HELP "\nTo serve other machines, end with: -- --host 0.0.0.0 --api-key-file FILE\n",
    .run = run,
};
