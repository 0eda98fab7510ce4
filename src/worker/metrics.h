// The supervisor's report in Prometheus's text format, over HTTP.
#pragma once

#include "worker/lobby.h"

// Answers one request. The visitor proves no key, so it stays in its lobby throughout.
void metrics_serve(struct visitor *visitor);
