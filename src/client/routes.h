// Sets up the ways by which workers reach each other.
#pragma once

#include <stdint.h>

// With `order`. Afterwards every pair of the ranks in the mask can exchange data: directly if either worker
// can dial the other within the deadline, and otherwise through this client. Pairs are dialed all at once.
void routes_ensure(uint32_t rank_mask);
