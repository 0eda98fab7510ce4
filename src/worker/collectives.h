// Commands that several devices carry out together, each at its own place in its own stream.
#pragma once

#include "worker/device.h"

// SEND or RECEIVE.
MUST_CHECK status collective_transfer(struct device *device, const struct message *command,
                                      struct error *error);

// Replaces a tensor of floats with its sum over the ranks. Terms are added in rank order, so every rank ends
// with the same bits.
MUST_CHECK status collective_sum(struct device *device, const struct message *command, struct writer *scratch,
                                 struct error *error);
