// What Linux and macOS both have, under different names. The sources use Linux's.
#pragma once

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#define TCP_KEEPIDLE TCP_KEEPALIVE
#define program_invocation_short_name getprogname()
#define PRELOAD_VARIABLE "DYLD_INSERT_LIBRARIES"
#define LIBRARY_PATH_VARIABLE "DYLD_LIBRARY_PATH"
extern char **environ;
#else
#define PRELOAD_VARIABLE "LD_PRELOAD"
#define LIBRARY_PATH_VARIABLE "LD_LIBRARY_PATH"
#endif
