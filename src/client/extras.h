// The plugin's side of base/plugin_extras.h.
#pragma once

#include "base/plugin_extras.h"

transport_function extras_name_transport;

// Acts on the variables.
void extras_prepare(void);
