// Why a worker could not be used, and what to do about it.
#pragma once

#include "cluster/survey.h"

struct diagnosis {
    struct error cause;
    struct error fix;
};

// For a contact that failed. It may call that address again, to learn what is there.
void diagnose(const struct contact *contact, struct diagnosis *diagnosis);
