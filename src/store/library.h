// The GGUF files in a worker's --models folder that may hold a client's weights. Names prove nothing: a piece
// is taken from a file only if its digest matches.
#pragma once

#include "store/model_file.h"

struct library;

// The files of that size, in the folder and those below it. With a size of 0 it is all of them, and pieces
// are looked up by their tensor's name. NULL if there is none.
struct library *library_open(const char *folder, uint64_t file_size);

// Calls `visit` with every folder and GGUF file that library_open() would look at.
void library_survey(const char *folder, void (*visit)(const char *path, bool is_folder, void *context),
                    void *context);

// Safe from several threads.
bool library_read(struct library *library, const struct piece *piece, uint8_t *bytes);

// Accepts NULL.
void library_close(struct library *library);
