// What the client does with each message from a worker. A channel's owner is its `struct remote`.
#pragma once

#include "link/channel.h"

extern const struct channel_handlers inbox_handlers;
