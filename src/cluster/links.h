// Tries the links that a run would use: from this machine to each worker, and between every two workers.
#pragma once

#include "cluster/survey.h"

// An array with an object for each link: `from` (null for this machine), `to`, and what link_check() gives.
// Where only the second of two workers can call the other, it is `from`, and `one_way` says what stopped the
// first.
json_t *links_check(const struct survey *survey);
