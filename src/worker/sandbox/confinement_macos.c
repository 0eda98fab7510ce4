#include "worker/sandbox/sandbox.h"

const char *confinement_shortfall(void) {
    return "there is none on macOS";
}

status confinement_enter(const struct needs *needs, struct error *error) {
    (void)needs, (void)error;
    return STATUS_OK;
}
