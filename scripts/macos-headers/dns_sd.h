// Stands in for Bonjour's header, which the cross compiler lacks: only the calls that Caravan makes.
#pragma once

#include <stdint.h>

typedef struct bonjour_operation *DNSServiceRef;
typedef uint32_t DNSServiceFlags;
typedef int32_t DNSServiceErrorType;

enum { kDNSServiceFlagsAdd = 2 };

int DNSServiceRefSockFD(DNSServiceRef);
DNSServiceErrorType DNSServiceProcessResult(DNSServiceRef);

DNSServiceErrorType DNSServiceRegister(DNSServiceRef *, DNSServiceFlags, uint32_t, const char *, const char *,
                                       const char *, const char *, uint16_t, uint16_t, const void *,
                                       void (*)(DNSServiceRef, DNSServiceFlags, DNSServiceErrorType,
                                                const char *, const char *, const char *, void *),
                                       void *);

DNSServiceErrorType DNSServiceBrowse(DNSServiceRef *, DNSServiceFlags, uint32_t, const char *, const char *,
                                     void (*)(DNSServiceRef, DNSServiceFlags, uint32_t, DNSServiceErrorType,
                                              const char *, const char *, const char *, void *),
                                     void *);

DNSServiceErrorType
DNSServiceResolve(DNSServiceRef *, DNSServiceFlags, uint32_t, const char *, const char *, const char *,
                  void (*)(DNSServiceRef, DNSServiceFlags, uint32_t, DNSServiceErrorType, const char *,
                           const char *, uint16_t, uint16_t, const unsigned char *, void *),
                  void *);
