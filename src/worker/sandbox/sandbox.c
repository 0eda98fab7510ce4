#include "worker/sandbox/sandbox.h"

#include "base/parse.h"

#include <stdlib.h>

static status read_switch(bool *is_off, struct error *error) {
    static const char *const names[] = {"on", "off"};
    size_t choice = 0;
    TRY(parse_environment_choice(SANDBOX_VARIABLE, names, COUNT_OF(names), &choice, error));
    *is_off = choice;
    return STATUS_OK;
}

const char *sandbox_shortfall(void) {
    bool is_off = false;
    struct error ignored;
    return read_switch(&is_off, &ignored) == STATUS_OK && is_off ? "it is switched off"
                                                                 : confinement_shortfall();
}

status sandbox_prepare(const struct worker_options *options, struct error *error) {
    bool is_off = false;
    TRY(read_switch(&is_off, error));
    if (is_off || !options->stock_clients || !confinement_shortfall()) return STATUS_OK;
    return FAIL(error, STATUS_UNSUPPORTED,
                "--stock-clients lets strangers in, and the sandbox is incomplete: %s; add --no-sandbox to "
                "serve them all the same",
                confinement_shortfall());
}

status sandbox_enter(const struct session_config *config, bool is_stock, struct error *error) {
    bool is_off = false;
    TRY(read_switch(&is_off, error));
    if (is_off) return STATUS_OK;
    struct needs needs = {.storage = &config->storage, .is_stock = is_stock};
    for (size_t i = 0; i < config->device_count; i++) needs.has_gpu |= !config->devices[i].is_cpu;
    status result = confinement_enter(&needs, error);
    if (result == STATUS_OK) return STATUS_OK;
    return FAIL(error, result, "cannot enter the sandbox: %s; " SANDBOX_VARIABLE "=off does without",
                error->text);
}
