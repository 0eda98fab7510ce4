#include "link/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

// Several records go to the carrier in one write, and come from it in one read.
#define BATCH_BYTES (64 * KIB)

// Far below the amount that AES-GCM may protect under one key.
#define REKEY_BYTES ((uint64_t)1 << 36)

static const unsigned char identity[] = "caravan";

struct tls_link {
    struct link link;
    struct link *carrier;
    SSL *ssl;
    const struct key *key; // during the handshake
    struct writer sealed;  // records that the carrier has yet to take, from `sealed_start` on
    size_t sealed_start;
    uint64_t bytes_under_key;
    bool starved; // the last read found nothing
    status carrier_status;
    struct error carrier_error;
};

static SSL_CTX *context;
static BIO_METHOD *carrier_method;

static int carrier_read(BIO *bio, char *bytes, size_t capacity, size_t *count) {
    struct tls_link *self = BIO_get_data(bio);
    BIO_clear_retry_flags(bio);
    self->carrier_status =
        self->carrier->methods->read(self->carrier, bytes, capacity, count, &self->carrier_error);
    if (self->carrier_status != STATUS_OK) return 0;
    if (!*count) BIO_set_retry_read(bio);
    return *count > 0;
}

static int carrier_write(BIO *bio, const char *bytes, size_t size, size_t *count) {
    struct tls_link *self = BIO_get_data(bio);
    write_bytes(&self->sealed, bytes, size);
    self->link.holds_bytes = true;
    *count = size;
    return 1;
}

static long carrier_control(BIO *bio, int command, long number, void *pointer) {
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static SSL_SESSION *key_session(SSL *ssl) {
    const struct tls_link *self = SSL_get_app_data(ssl);
    // The cipher named here only fixes the hash, which both of our suites share.
    const SSL_CIPHER *cipher = SSL_CIPHER_find(ssl, (const unsigned char[]){0x13, 0x01});
    SSL_SESSION *session = SSL_SESSION_new();
    if (session && cipher && self->key && SSL_SESSION_set1_master_key(session, self->key->bytes, KEY_BYTES) &&
        SSL_SESSION_set_cipher(session, cipher) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION)) {
        return session;
    }
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const unsigned char **name, size_t *name_size,
                     SSL_SESSION **session) {
    (void)digest;
    *name = identity;
    *name_size = sizeof identity - 1;
    *session = key_session(ssl);
    return *session != NULL;
}

static int find_key(SSL *ssl, const unsigned char *name, size_t name_size, SSL_SESSION **session) {
    bool ours = name_size == sizeof identity - 1 && memcmp(name, identity, name_size) == 0;
    *session = ours ? key_session(ssl) : NULL;
    return *session != NULL;
}

static void make_context(void) {
    carrier_method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "caravan link");
    SSL_CTX *made = SSL_CTX_new(TLS_method());
    if (!carrier_method || !made || !SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256")) {
        return;
    }
    BIO_meth_set_read_ex(carrier_method, carrier_read);
    BIO_meth_set_write_ex(carrier_method, carrier_write);
    BIO_meth_set_ctrl(carrier_method, carrier_control);
    SSL_CTX_set_psk_use_session_callback(made, offer_key);
    SSL_CTX_set_psk_find_session_callback(made, find_key);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_clear_options(made, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_read_ahead(made, 1);
    SSL_CTX_set_default_read_buffer_len(made, BATCH_BYTES + 2 * KIB);
    context = made;
}

static status openssl_failure(status code, struct error *error) {
    const char *reason = ERR_reason_error_string(ERR_peek_last_error());
    ERR_clear_error();
    return FAIL(error, code, "TLS failed (%s)", reason ? reason : "no reason given");
}

// After a call that did not succeed: STATUS_OK if it only needs more input.
static status explain(struct tls_link *self, int result, struct error *error) {
    if (SSL_get_error(self->ssl, result) == SSL_ERROR_WANT_READ) return STATUS_OK;
    if (self->carrier_status == STATUS_OK) return openssl_failure(STATUS_DENIED, error);
    ERR_clear_error();
    *error = self->carrier_error;
    return self->carrier_status;
}

static status tls_read(struct link *link, void *bytes, size_t capacity, size_t *count, struct error *error) {
    struct tls_link *self = (struct tls_link *)link;
    ERR_clear_error(); // the program that loaded us may have left its own
    *count = 0;
    self->starved = !SSL_read_ex(self->ssl, bytes, capacity, count);
    return self->starved ? explain(self, 0, error) : STATUS_OK;
}

static status drain(struct tls_link *self, struct error *error) {
    size_t count = 0;
    do {
        TRY(self->carrier->methods->write(self->carrier, self->sealed.data + self->sealed_start,
                                          self->sealed.size - self->sealed_start, &count, error));
        self->sealed_start += count;
    } while (count && self->sealed_start < self->sealed.size);
    if (self->sealed_start == self->sealed.size) self->sealed_start = self->sealed.size = 0;
    self->link.holds_bytes = self->sealed.size || self->carrier->holds_bytes;
    return STATUS_OK;
}

static status tls_write(struct link *link, const void *bytes, size_t size, size_t *count,
                        struct error *error) {
    struct tls_link *self = (struct tls_link *)link;
    *count = 0;
    if (link->holds_bytes) TRY(drain(self, error));
    if (self->sealed.size || !size) return STATUS_OK;
    if (self->bytes_under_key >= REKEY_BYTES && SSL_key_update(self->ssl, SSL_KEY_UPDATE_NOT_REQUESTED)) {
        self->bytes_under_key = 0;
    }
    if (!SSL_write_ex(self->ssl, bytes, MIN(size, BATCH_BYTES), count))
        return openssl_failure(STATUS_CLOSED, error);
    self->bytes_under_key += *count;
    return drain(self, error);
}

static bool tls_arm(struct link *link, short events, struct pollfd *watch) {
    struct tls_link *self = (struct tls_link *)link;
    return self->carrier->methods->arm(self->carrier, events, watch) || (events & POLLIN && !self->starved);
}

static void tls_linger(struct link *link) {
    link_linger(((struct tls_link *)link)->carrier);
}

// No closing alert is sent: messages carry their lengths, so a cut stream is never taken for a whole one.
static void tls_close(struct link *link) {
    struct tls_link *self = (struct tls_link *)link;
    SSL_free(self->ssl);
    link_close(self->carrier);
    writer_free(&self->sealed);
    free(self);
}

static status shake_hands(struct tls_link *self, enum tls_role role, int64_t deadline_ns,
                          struct error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_context);
    self->ssl = context ? SSL_new(context) : NULL;
    BIO *bio = self->ssl ? BIO_new(carrier_method) : NULL;
    if (!bio) return openssl_failure(STATUS_SYSTEM, error);
    BIO_set_data(bio, self);
    BIO_set_init(bio, 1);
    SSL_set_bio(self->ssl, bio, bio);
    SSL_set_app_data(self->ssl, self);
    // No certificate is trusted, so a server that offers one in place of the key fails.
    if (role == TLS_CONNECT) SSL_set_verify(self->ssl, SSL_VERIFY_PEER, NULL);
    for (;;) {
        ERR_clear_error();
        int result = role == TLS_CONNECT ? SSL_connect(self->ssl) : SSL_accept(self->ssl);
        status progress = result == 1 ? STATUS_OK : explain(self, result, error);
        // A failure's alert goes out too: it tells the other end that the key was refused.
        struct error write_error;
        status written = link_write_all(&self->link, "", 0, deadline_ns, &write_error);
        TRY(progress);
        if (written != STATUS_OK) return FAIL(error, written, "%s", write_error.text);
        if (result == 1) break;
        TRY(link_wait(self->carrier, POLLIN, deadline_ns, error));
    }
    return SSL_session_reused(self->ssl) ? STATUS_OK : FAIL(error, STATUS_DENIED, "the key was not used");
}

status tls_link_open(struct link *carrier, enum tls_role role, const struct key *key, int64_t deadline_ns,
                     struct link **link, struct error *error) {
    static const struct link_methods methods = {tls_read, tls_write, tls_arm, tls_close, tls_linger};
    struct tls_link *self = alloc_zeroed(1, sizeof *self);
    self->link = (struct link){.methods = &methods, .name = carrier->name};
    self->carrier = carrier;
    self->key = key;
    status result = shake_hands(self, role, deadline_ns, error);
    self->key = NULL;
    if (result == STATUS_OK) {
        *link = &self->link;
    } else {
        tls_close(&self->link);
    }
    return result;
}
