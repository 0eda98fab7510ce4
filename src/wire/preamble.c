#include "wire/preamble.h"

#include "base/bytes.h"
#include "wire/limits.h"

#include <string.h>

static const uint8_t magic[4] = {'C', 'R', 'V', 'N'};

static void opening_encode(unsigned code, uint8_t *bytes) {
    memcpy(bytes, magic, sizeof magic);
    store_fixed(bytes + 4, PROTOCOL_VERSION, 2);
    bytes[6] = (uint8_t)code;
}

static status opening_check(const uint8_t *bytes, struct error *error) {
    if (memcmp(bytes, magic, sizeof magic) != 0)
        return FAIL(error, STATUS_INVALID, "it does not speak Caravan");
    unsigned version = (unsigned)load_fixed(bytes + 4, 2);
    if (version == PROTOCOL_VERSION) return STATUS_OK;
    return FAIL(error, STATUS_UNSUPPORTED, "it speaks Caravan protocol %u and we speak %u; update Caravan %s",
                version, PROTOCOL_VERSION, version < PROTOCOL_VERSION ? "on that machine" : "here");
}

void preamble_encode(const struct preamble *preamble, uint8_t bytes[PREAMBLE_BYTES]) {
    opening_encode(preamble->purpose, bytes);
    bytes[7] = preamble->rank;
    store_fixed(bytes + 8, preamble->attempt, 4);
    memcpy(bytes + 12, preamble->session, SESSION_ID_BYTES);
}

status preamble_decode(const uint8_t bytes[PREAMBLE_BYTES], struct preamble *preamble, struct error *error) {
    TRY(opening_check(bytes, error));
    if (bytes[6] >= PURPOSE_COUNT || bytes[7] >= MAX_DEVICES)
        return FAIL(error, STATUS_INVALID, "bad preamble");
    preamble->purpose = (enum purpose)bytes[6];
    preamble->rank = bytes[7];
    preamble->attempt = (uint32_t)load_fixed(bytes + 8, 4);
    memcpy(preamble->session, bytes + 12, SESSION_ID_BYTES);
    return STATUS_OK;
}

void verdict_encode(enum verdict verdict, uint8_t bytes[VERDICT_BYTES]) {
    opening_encode(verdict, bytes);
}

status verdict_decode(const uint8_t bytes[VERDICT_BYTES], struct error *error) {
    TRY(opening_check(bytes, error));
    return bytes[6] == VERDICT_PROCEED ? STATUS_OK : FAIL(error, STATUS_DENIED, "it has no such session");
}
