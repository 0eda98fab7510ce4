#include "cli/plan.h"

#include "cluster/plan_report.h"
#include "link/handshake.h"

#include <stdlib.h>
#include <string.h>

status order_read(const struct command *command, int count, char **arguments, struct order *order, bool *json,
                  struct error *error) {
    const struct option long_options[] = {{"help", no_argument, NULL, 'h'},
                                          {"rpc", required_argument, NULL, 'r'},
                                          {"no-local", no_argument, NULL, 'n'},
                                          {"trusted-fabric", no_argument, NULL, 't'},
                                          {json ? "json" : NULL, no_argument, NULL, 'j'},
                                          {0}};
    int own_count = 1;
    while (own_count < count && strcmp(arguments[own_count], "--") != 0) own_count++;
    order->uses_this_machine = true;
    while (optind < own_count) {
        int option = 0;
        if (command_next_option(command, own_count, arguments, "", long_options, &option, error) != STATUS_OK)
            return FAIL(error, STATUS_INVALID, "%s; llama-server's options go after `--`", error->text);
        if (option == 'r') order->rpc = optarg;
        if (option == 'n') order->uses_this_machine = false;
        if (option == 't') setenv(TRUST_VARIABLE, "1", 1);
        if (option == 'j' && json) *json = true;
        if (option != -1) continue;
        if (order->model) {
            return FAIL(error, STATUS_INVALID, "'%s' follows the model '%s'; name only one",
                        arguments[optind], order->model);
        }
        order->model = arguments[optind++];
    }
    if (!order->model) {
        return FAIL(error, STATUS_INVALID, "no model is named; see `caravan %s --help`", command->name);
    }
    char **rest = arguments + own_count + (own_count < count);
    TRY(server_options_read((const char *const *)rest, &order->options, error));
    return order_locate(order, error);
}

static status run(int count, char **arguments, struct error *error) {
    static struct order order;
    static struct plan plan;
    bool json = false;
    TRY(order_read(&plan_command, count, arguments, &order, &json, error));
    status result = plan_make(&plan, &order, ABSENCE_FAILS, error);
    if (result == STATUS_OK) (json ? plan_print_json : plan_print)(&plan, stdout);
    plan_release(&plan);
    return result;
}

const struct command plan_command = {
    .name = "plan",
    .summary = "measure the workers, and show the best way to spread a model over them",
    .help =
        "usage: caravan plan MODEL [--rpc HOST:PORT,..] [--json] [-- LLAMA_SERVER_OPTION..]\n\n"
        "Measures every device and link, and chooses the devices, their order, the split and the ratios.\n"
        "It prints the placement, the predicted speed and the equivalent command, and uploads nothing.\n" //
    PLAN_OPTIONS_HELP "  --json               print the plan as JSON\n\n"
        "Options such as -c, -np, -ub, -ctk and -sm are taken into account.\n",
    .run = run,
};
