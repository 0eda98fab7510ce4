// Usage: packet-delay DEVICE DELAY_US JITTER_US
// Makes a tun device that hands each IPv4 packet back after a delay, until stdin ends. Packets between the
// same two hosts stay in order.
#include "base/alloc.h"
#include "base/clock.h"
#include "base/parse.h"

#include <fcntl.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define HEADER_BYTES sizeof(struct virtio_net_hdr)

struct packet {
    struct packet *earlier, *later;
    int64_t due_ns;
    size_t size;
    uint8_t bytes[];
};

// A ring in order of due time.
static struct packet queue = {&queue, &queue, 0, 0};

static int open_device(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    // With offloads, TCP arrives in pieces of up to 64 KiB, which costs far less of the measured cores.
    if (device < 0 || ioctl(device, TUNSETIFF, &request) ||
        ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)) {
        perror("packet-delay: cannot make the device");
        exit(1);
    }
    return device;
}

static void hold(const uint8_t *bytes, size_t size, int64_t due_ns) {
    static int64_t last_due_ns[256][256]; // by the last byte of each address
    if (size < HEADER_BYTES + sizeof(struct ip)) return;
    const uint8_t *ends = bytes + HEADER_BYTES + offsetof(struct ip, ip_src);
    int64_t *last_ns = &last_due_ns[ends[3]][ends[7]];
    *last_ns = MAX(*last_ns, due_ns);
    struct packet *earlier = queue.earlier;
    while (earlier->due_ns > *last_ns) earlier = earlier->earlier;
    struct packet *packet = alloc_resized(NULL, sizeof *packet + size);
    *packet = (struct packet){earlier, earlier->later, *last_ns, size};
    memcpy(packet->bytes, bytes, size);
    earlier->later->earlier = packet;
    earlier->later = packet;
}

// Returns the time until the next packet is due.
static int64_t release_due(int device) {
    for (struct packet *packet = queue.later; packet != &queue; packet = queue.later) {
        int64_t left_ns = packet->due_ns - clock_now_ns();
        if (left_ns > 0) return left_ns;
        if (write(device, packet->bytes, packet->size) < 0) perror("packet-delay: lost a packet");
        queue.later = packet->later;
        queue.later->earlier = &queue;
        free(packet);
    }
    return SECOND_NS;
}

int main(int count, char **arguments) {
    uint64_t delay_us = 0;
    uint64_t jitter_us = 0;
    struct error error;
    if (count != 4 || parse_number("", arguments[2], 0, 1000000, &delay_us, &error) != STATUS_OK ||
        parse_number("", arguments[3], 0, 1000000, &jitter_us, &error) != STATUS_OK) {
        fputs("usage: packet-delay DEVICE DELAY_US JITTER_US\n", stderr);
        return 2;
    }
    int device = open_device(arguments[1]);
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}))
        perror("packet-delay: busy cores will add to the delay");
    fputs("ready\n", stderr);
    unsigned short seed[3] = {0};
    struct pollfd watches[] = {{.fd = STDIN_FILENO, .events = POLLIN}, {.fd = device, .events = POLLIN}};
    while (!watches[0].revents) {
        int64_t left_ns = release_due(device);
        ppoll(watches, COUNT_OF(watches), &(struct timespec){left_ns / SECOND_NS, left_ns % SECOND_NS}, NULL);
        static uint8_t bytes[HEADER_BYTES + IP_MAXPACKET];
        ssize_t size = read(device, bytes, sizeof bytes);
        uint64_t held_us = delay_us + (uint64_t)nrand48(seed) % (jitter_us + 1);
        if (size > 0) hold(bytes, (size_t)size, clock_now_ns() + 1000 * (int64_t)held_us);
    }
    return 0;
}
