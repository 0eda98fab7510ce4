#include "link/control.h"

#include "link/address.h"

status control_open(struct control *control, const struct address *address, const struct key *key,
                    int64_t deadline_ns, struct description *description, struct error *error) {
    control->whereabouts = (struct whereabouts){.address_count = 1, .addresses = {*address}};
    control->dial = (struct dial){.whereabouts = &control->whereabouts,
                                  .preamble = {.purpose = PURPOSE_CONTROL},
                                  .key = key,
                                  .transport = TRANSPORT_TCP,
                                  .deadline_ns = deadline_ns};
    TRY(handshake_dial(&control->dial, &control->link, error));
    struct message message;
    TRY(link_receive(control->link, MESSAGE_DESCRIPTION, &message, &control->storage, deadline_ns, error));
    return description_decode(message.payload, message.payload_size, description, error);
}

void control_close(struct control *control) {
    link_close(control->link);
    writer_free(&control->storage);
}

void whereabouts_add_reached(struct whereabouts *announced, const struct address *reached) {
    bool listed = announced->address_count == MAX_ANNOUNCED_ADDRESSES;
    for (size_t i = 0; i < announced->address_count; i++) {
        listed |= address_equal(&announced->addresses[i], reached);
    }
    if (!listed) announced->addresses[announced->address_count++] = *reached;
}
