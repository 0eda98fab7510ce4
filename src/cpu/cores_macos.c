// How many threads are worth running.
#include "base/alloc.h"
#include "cpu/engine.h"

#include <sys/sysctl.h>

int engine_default_thread_count(void) {
    int count = 0;
    sysctlbyname("hw.physicalcpu", &count, &(size_t){sizeof count}, NULL, 0);
    return MAX(count, 1);
}
