#include "link/rdma/ports.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "base/parse.h"
#include "link/rdma/apple.h"
#include "link/rdma/verbs.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Tables have up to 1,024 entries, which fill from the start, and each costs a system call.
#define SCANNED_GIDS 64

#ifdef __APPLE__
#define NO_DEVICE_ADVICE APPLE_ENABLE_ADVICE
#else
#define NO_DEVICE_ADVICE "see `ibv_devices`"
#endif

// The patience is above the time in which RC gives up by itself.
#define RELIABLE_RULES(fabric_name, advice)                                                                  \
    {.name = (fabric_name),                                                                                  \
     .is_reliable = true,                                                                                    \
     .slot_bytes = 16 * KIB,                                                                                 \
     .slot_count = 64,                                                                                       \
     .patience_ns = 10 * SECOND_NS,                                                                          \
     .silence_advice = (advice),                                                                             \
     .shortage_advice = "see `rdma resource` for what holds the others"}

struct survey {
    struct fabric_offer *offer;
    struct port *ports;
    struct ifaddrs *interfaces;
    uint8_t connection_gid[GID_BYTES];
    int wanted_gid; // or -1
};

const struct fabric_rules *port_rules(const struct port *port) {
    static const struct fabric_rules reliable[] = {
        [FABRIC_INFINIBAND] = RELIABLE_RULES("InfiniBand", "check that both ports are in one partition"),
        [FABRIC_ROCE_V1] = RELIABLE_RULES("RoCE v1", "check that both ports are on one Ethernet segment"),
        [FABRIC_ROCE_V2] =
            RELIABLE_RULES("RoCE v2", "check the MTU and that UDP port 4791 passes, or set GGML_RDMA_DEV"),
    };
    return port->public.kind == FABRIC_THUNDERBOLT ? &apple_rules : &reliable[port->public.kind];
}

// Also turns a netmask into the mask of a GID, if `padding` is 0xff.
static void gid_of_address(const struct sockaddr *address, int family, uint8_t padding, uint8_t *gid) {
    if (family == AF_INET6) {
        memcpy(gid, &((const struct sockaddr_in6 *)address)->sin6_addr, GID_BYTES);
    } else if (family == AF_INET) {
        memset(gid, padding, 10);
        memset(gid + 10, 0xff, 2);
        memcpy(gid + 12, &((const struct sockaddr_in *)address)->sin_addr, 4);
    }
}

static uint8_t prefix_bits_of(const struct survey *survey, const uint8_t *gid) {
    for (const struct ifaddrs *at = survey->interfaces; at; at = at->ifa_next) {
        uint8_t bytes[GID_BYTES] = {0};
        if (!at->ifa_addr || !at->ifa_netmask) continue;
        gid_of_address(at->ifa_addr, at->ifa_addr->sa_family, 0, bytes);
        if (memcmp(bytes, gid, GID_BYTES) != 0) continue;
        gid_of_address(at->ifa_netmask, at->ifa_addr->sa_family, 0xff, bytes);
        int bits = 0;
        for (size_t i = 0; i < GID_BYTES; i++) bits += __builtin_popcount(bytes[i]);
        return (uint8_t)bits;
    }
    return gid_is_ipv4(gid) ? 8 * GID_BYTES : 64;
}

static enum fabric_kind kind_of(const struct port *port, const struct ibv_port_attr *attributes) {
    if (apple_is_thunderbolt(port->device)) return FABRIC_THUNDERBOLT;
    if (attributes->link_layer != IBV_LINK_LAYER_ETHERNET) return FABRIC_INFINIBAND;
    char text[160];
    snprintf(text, sizeof text, "/sys/class/infiniband/%s/ports/%u/gid_attrs/types/%d", port->device,
             port->number, port->gid_index);
    FILE *file = fopen(text, "re");
    bool is_v1 = file && fgets(text, sizeof text, file) && strstr(text, "v1");
    if (file) fclose(file);
    return is_v1 ? FABRIC_ROCE_V1 : FABRIC_ROCE_V2;
}

// Only a port's best GIDs are offered; 0 is unusable.
static int grade_of(const struct port *port) {
    const uint8_t *gid = port->public.gid;
    if (port->public.kind == FABRIC_THUNDERBOLT) return gid_is_ipv4(gid);
    if (port->public.kind == FABRIC_INFINIBAND) return 1;
    bool is_link_local = gid[0] == 0xfe && gid[1] == 0x80;
    return 1 + 2 * (port->public.kind == FABRIC_ROCE_V2) + !is_link_local;
}

static void list_gids(struct survey *survey, struct ibv_context *context, struct port port,
                      const struct ibv_port_attr *attributes) {
    struct fabric_offer *offer = survey->offer;
    size_t first = offer->port_count;
    int best_grade = 1;
    int end = MIN(attributes->gid_tbl_len, survey->wanted_gid < 0 ? SCANNED_GIDS : survey->wanted_gid + 1);
    for (port.gid_index = MAX(survey->wanted_gid, 0); port.gid_index < end; port.gid_index++) {
        union ibv_gid gid;
        if (verbs.query_gid(context, port.number, port.gid_index, &gid) || !gid.global.interface_id) continue;
        port.public = (struct fabric_port){
            .kind = kind_of(&port, attributes),
            .prefix_bits = prefix_bits_of(survey, gid.raw),
            .lid = attributes->lid,
            .mtu = (uint8_t)attributes->active_mtu,
            .carries_connection = memcmp(gid.raw, survey->connection_gid, GID_BYTES) == 0,
        };
        memcpy(port.public.gid, gid.raw, GID_BYTES);
        int grade = grade_of(&port);
        if (grade > best_grade) offer->port_count = first;
        best_grade = MAX(best_grade, grade);
        if (grade < best_grade || offer->port_count == MAX_FABRIC_PORTS) continue;
        offer->ports[offer->port_count] = port.public;
        survey->ports[offer->port_count++] = port;
    }
    if (offer->port_count > first) return;
    if (survey->wanted_gid >= 0) {
        error_format(&offer->obstacle, "%s has no usable GID %d; correct GGML_RDMA_GID", port.device,
                     survey->wanted_gid);
    } else {
        error_format(&offer->obstacle, "%s has no usable GID; %s", port.device,
                     apple_is_thunderbolt(port.device) ? APPLE_ADDRESS_ADVICE
                                                       : "give its interface an IP address");
    }
}

static status open_device(struct ibv_device *device, struct ibv_context **context, struct error *error) {
    *context = verbs.open_device(device);
    if (*context) return STATUS_OK;
    return FAIL(error, STATUS_SYSTEM, "%s cannot be opened (%s); check this user's access to it",
                verbs.get_device_name(device), strerror(errno));
}

static void list_device(struct survey *survey, struct ibv_device *device) {
    struct port port = {0};
    snprintf(port.device, sizeof port.device, "%s", verbs.get_device_name(device));
    struct ibv_context *context = NULL;
    if (open_device(device, &context, &survey->offer->obstacle) != STATUS_OK) return;
    struct ibv_device_attr limits = {0};
    verbs.query_device(context, &limits);
    for (int number = 1; number <= limits.phys_port_cnt; number++) {
        struct ibv_port_attr attributes = {.max_mtu = IBV_MTU_256, .active_mtu = IBV_MTU_256};
        port.number = (uint8_t)number;
        if (!verbs.query_port(context, port.number, &attributes) && attributes.state == IBV_PORT_ACTIVE)
            list_gids(survey, context, port, &attributes);
    }
    verbs.close_device(context);
}

static status survey_devices(struct survey *survey, struct ibv_device **devices, struct error *error) {
    if (!devices || !*devices)
        return FAIL(error, STATUS_UNSUPPORTED, "there is no RDMA device; " NO_DEVICE_ADVICE);
    survey->offer->state = FABRIC_PRESENT;
    const char *wanted = getenv("GGML_RDMA_GID");
    uint64_t index = 0;
    if (wanted && *wanted) {
        TRY(parse_number("GGML_RDMA_GID", wanted, 0, UINT8_MAX, &index, error));
        survey->wanted_gid = (int)index;
    }
    wanted = getenv("GGML_RDMA_DEV");
    error_format(error, "no RDMA port is active; check the cable, and see `ibv_devinfo`");
    bool found = false;
    for (; *devices; devices++) {
        if (wanted && *wanted && strcmp(wanted, verbs.get_device_name(*devices)) != 0) continue;
        found = true;
        list_device(survey, *devices);
    }
    if (found) return survey->offer->port_count ? STATUS_OK : STATUS_UNSUPPORTED;
    return FAIL(error, STATUS_INVALID, "there is no RDMA device '%s'; correct GGML_RDMA_DEV", wanted);
}

void ports_list(int socket, struct fabric_offer *offer, struct port ports[MAX_FABRIC_PORTS]) {
    offer->state = FABRIC_ABSENT;
    if (verbs_load(&offer->obstacle) != STATUS_OK) return;
    struct survey survey = {.offer = offer, .ports = ports, .wanted_gid = -1};
    struct sockaddr_storage own = {0};
    socklen_t size = sizeof own;
    getsockname(socket, (struct sockaddr *)&own, &size);
    gid_of_address((struct sockaddr *)&own, own.ss_family, 0, survey.connection_gid);
    if (getifaddrs(&survey.interfaces)) survey.interfaces = NULL;
    struct ibv_device **devices = verbs.get_device_list(NULL);
    if (survey_devices(&survey, devices, &offer->obstacle) == STATUS_OK) *offer->obstacle.text = '\0';
    if (devices) verbs.free_device_list(devices);
    if (survey.interfaces) freeifaddrs(survey.interfaces);
}

status port_open_device(const struct port *port, struct ibv_context **context, struct error *error) {
    struct ibv_device **devices = verbs.get_device_list(NULL);
    status result = FAIL(error, STATUS_SYSTEM, "%s has gone", port->device);
    for (struct ibv_device **at = devices; at && *at; at++) {
        if (strcmp(port->device, verbs.get_device_name(*at)) == 0) result = open_device(*at, context, error);
    }
    if (devices) verbs.free_device_list(devices);
    return result;
}
