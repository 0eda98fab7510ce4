// The cluster key: 32 random bytes, kept as one line of base64 in a file that only its owner can read.
#pragma once

#include "wire/description.h"

#include <limits.h>
#include <stdio.h>

struct key_text {
    char text[45];
};

// From the system's generator; the process ends with a message if that fails.
void random_fill(void *bytes, size_t size);

struct key_text key_format(const struct key *key);

// Reads a key as people save one (base/lines.h). `source` names the stream in errors.
MUST_CHECK status key_read(FILE *stream, const char *source, struct key *key, struct error *error);

// $CARAVAN_HOME/key, or caravan/key in the user's configuration folder.
MUST_CHECK status key_path(char path[PATH_MAX], struct error *error);

// Makes the key on first use. Processes that race to do so all get the same one.
MUST_CHECK status key_load(struct key *key, struct error *error);

#define KEY_PREVIOUS_SUFFIX ".previous"

// Replaces the stored key in one step. A different earlier one is kept beside it as key.previous.
MUST_CHECK status key_store(const struct key *key, struct error *error);

// The key of one link into a session, so that a peer never learns the session's own key.
struct key key_for_peer(const struct key *session_key, uint8_t rank, uint32_t attempt);
