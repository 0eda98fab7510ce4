#include "cpu/neon/detect.h"

#include <sys/auxv.h>

bool runs_neon(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}
