// Real workers on loopback for a C test. They end with it, however it ends.
#pragma once

#include "link/address.h"

// Also gives the test a CARAVAN_HOME of its own, which is removed at exit.
struct address worker_start(const char *devices, const char *option);

// Loads the plugin for these workers.
void plugin_load(const struct address *workers, size_t count);

// That folder.
const char *test_home(void);
