// Shows a plan to people and to programs.
#pragma once

#include "cluster/plan.h"

void plan_print(const struct plan *plan, FILE *stream);
void plan_print_json(const struct plan *plan, FILE *stream);

// Why a device has no part in the plan; NULL if it has one.
const char *plan_reason_left_out(const struct plan *plan, unsigned device);
