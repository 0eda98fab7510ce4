// The few bytes that open every connection in the clear: what it is for, and the worker's verdict. They let
// the supervisor pass a connection to its session before TLS starts, and name a version mismatch.
#pragma once

#include "base/status.h"

#include <stdint.h>

#define SESSION_ID_BYTES 16
#define PREAMBLE_BYTES 28
#define VERDICT_BYTES 7

enum purpose { PURPOSE_CONTROL, PURPOSE_CLIENT, PURPOSE_PEER, PURPOSE_CHECK, PURPOSE_FILE, PURPOSE_COUNT };
enum verdict { VERDICT_PROCEED, VERDICT_WRONG_VERSION, VERDICT_NO_SUCH_SESSION };

struct preamble {
    enum purpose purpose;
    uint8_t rank;     // PEER: the caller's first rank
    uint32_t attempt; // PEER: the client's number for this link
    uint8_t session[SESSION_ID_BYTES];
};

void preamble_encode(const struct preamble *preamble, uint8_t bytes[PREAMBLE_BYTES]);

// STATUS_UNSUPPORTED for another protocol version, STATUS_INVALID for anything that is not Caravan.
MUST_CHECK status preamble_decode(const uint8_t bytes[PREAMBLE_BYTES], struct preamble *preamble,
                                  struct error *error);

void verdict_encode(enum verdict verdict, uint8_t bytes[VERDICT_BYTES]);

// STATUS_OK only for VERDICT_PROCEED.
MUST_CHECK status verdict_decode(const uint8_t bytes[VERDICT_BYTES], struct error *error);
