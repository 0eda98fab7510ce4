// A worker's account of itself, for `caravan status`, `caravan doctor` and the metrics. docs/cluster.md lists
// its fields.
#pragma once

#include <jansson.h>

// In the supervisor, from any thread. It waits for no session.
json_t *report_make(void);

// A JSON string of any bytes. Control characters, and all but ASCII if the text is not UTF-8, become '?'.
json_t *json_text(const char *text);

// Members of an object, or "" and 0 if it has no such member of that type.
const char *json_text_at(const json_t *object, const char *name);
json_int_t json_number_at(const json_t *object, const char *name);
