// Helper threads and timed waits.
#pragma once

#include <pthread.h>
#include <stdint.h>

// The thread is detached and takes no asynchronous signals, which belong to the program that loaded us.
// The process ends with a message if no thread can be made.
void thread_start(void *(*run)(void *), void *argument);

_Noreturn void thread_sleep_forever(void);

// Like pthread_cond_wait(), returning by `deadline_ns` (see clock.h) at the latest.
void condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline_ns);
