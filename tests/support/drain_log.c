// Preloaded into llama.cpp's programs. They print their results through a logging thread and exit without
// waiting for it, so on a busy machine the end of their output would be lost at random.
#include <dlfcn.h>

__attribute__((destructor)) static void drain_log(void) {
    void *(*main_log)(void) = (void *(*)(void))dlsym(RTLD_DEFAULT, "_Z15common_log_mainv");
    void (*pause_log)(void *) = (void (*)(void *))dlsym(RTLD_DEFAULT, "_Z16common_log_pauseP10common_log");
    if (main_log && pause_log) pause_log(main_log());
}
