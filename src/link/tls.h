// TLS 1.3 over any link, authenticated both ways by a pre-shared key, with forward secrecy.
#pragma once

#include "link/link.h"
#include "wire/description.h"

enum tls_role { TLS_CONNECT, TLS_ACCEPT };

// Shakes hands, blocking. Takes `carrier`, also on failure. STATUS_DENIED means that the keys differ.
MUST_CHECK status tls_link_open(struct link *carrier, enum tls_role role, const struct key *key,
                                int64_t deadline_ns, struct link **link, struct error *error);
