#include "worker/pulls.h"

#include "base/log.h"
#include "link/rdma/lanes.h"
#include "worker/session.h"

#include <stdlib.h>
#include <string.h>

static struct request {
    bool is_open;
    struct packet *window;
} requests[MAX_DEVICES];

status pulls_deliver(struct packet **packet, struct error *error) {
    struct request *request = &requests[(*packet)->message.device];
    if (!request->is_open) return FAIL(error, STATUS_INVALID, "unexpected WINDOW message");
    *request = (struct request){.window = *packet};
    *packet = NULL;
    return STATUS_OK;
}

static struct packet *ask_for_window(uint8_t device) {
    struct request *request = &requests[device];
    hub_lock(session.hub);
    *request = (struct request){.is_open = true};
    channel_send(session.client, &(struct message){.type = MESSAGE_UNPULLED, .device = device});
    while (request->is_open) session_wait(0);
    struct packet *window = request->window;
    hub_unlock(session.hub);
    return window;
}

status pulls_fetch(const struct message *pull, uint8_t *bytes, size_t size, struct error *error) {
    if (lanes_pull(session.lanes, pull->pull.window, bytes, size, error) == STATUS_OK) return STATUS_OK;
    LOG_DEBUG("asking for a window that cannot be pulled: %s", error->text);
    struct packet *window = ask_for_window(pull->device);
    bool fits = window->message.payload_size == size;
    if (fits) memcpy(bytes, window->message.payload, size);
    free(window);
    return fits ? STATUS_OK : FAIL(error, STATUS_INVALID, "a WINDOW does not match its PULL");
}
