#include "cpu/neon/detect.h"

// Every Mac from the M1 on has it.
bool runs_neon(void) {
    return true;
}
