#include "store/digest.h"

#include "base/log.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct digest digest_of(const void *bytes, size_t size) {
    struct digest digest;
    if (EVP_Digest(bytes, size, digest.bytes, NULL, EVP_sha256(), NULL)) return digest;
    log_line("OpenSSL cannot compute SHA-256");
    _Exit(1);
}

bool digest_matches(const struct digest *digest, const void *bytes, size_t size) {
    struct digest actual = digest_of(bytes, size);
    return memcmp(actual.bytes, digest->bytes, DIGEST_BYTES) == 0;
}

struct digest_text digest_format(const struct digest *digest) {
    struct digest_text result;
    for (size_t i = 0; i < DIGEST_BYTES; i++) snprintf(result.text + 2 * i, 3, "%02x", digest->bytes[i]);
    return result;
}

bool digest_parse(const char *text, struct digest *digest) {
    size_t size = 0;
    return strlen(text) == sizeof(struct digest_text) - 1 &&
           strspn(text, "0123456789abcdef") == strlen(text) &&
           OPENSSL_hexstr2buf_ex(digest->bytes, DIGEST_BYTES, &size, text, '\0');
}
