// Loads the weights that a client offers from what this machine already has: the client's own file, a file in
// --models, or the store.
#pragma once

#include "store/library.h"
#include "worker/device.h"
#include "worker/keeper.h"
#include "worker/pacing.h"

// A model file of the client's, or weights that it holds only in memory.
struct origin {
    bool known;
    int same_file; // or -1
    struct library *library;
    char label[LABEL_BYTES];
};

// Set `device` and zero the rest.
struct weights {
    struct device *device;
    struct origin origins[MAX_MODEL_FILES];
    struct pacing pacing;
};

// FILE. Tells whether its pieces are worth offering, and whether they need digests for that.
MUST_CHECK status weights_note_file(struct weights *weights, const struct message *command,
                                    bool *wants_offers, bool *wants_digests, struct error *error);

// OFFER. Writes one `enum piece_fate` for each piece.
MUST_CHECK status weights_load(struct weights *weights, const struct message *command, struct writer *fates,
                               struct error *error);

// KEEP, for a piece that has been sent.
MUST_CHECK status weights_keep(struct weights *weights, struct keeper *keeper, const struct message *command,
                               struct error *error);
