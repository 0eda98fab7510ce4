// Where Caravan keeps things: under CARAVAN_HOME, or else in the user's XDG folders.
#pragma once

#include "base/status.h"

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

enum folder { FOLDER_CONFIG, FOLDER_CACHE };

// The path of `name` in that folder, or of the folder itself if `name` is NULL. Nothing is created.
MUST_CHECK status folder_path(enum folder folder, const char *name, char path[PATH_MAX], struct error *error);

// Writes a file that only its owner can read, making the folders above it. It is written whole under another
// name first, so no reader sees part of it. Unless `replace`, a file that is already there stays.
MUST_CHECK status file_publish(const char *path, const void *bytes, size_t size, bool replace,
                               struct error *error);

// Makes the folders above `path`, for their owner only. Sets errno on failure.
bool make_parent_folders(const char *path);
