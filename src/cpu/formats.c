#include "cpu/formats.h"

#include <string.h>

#define FORMAT_ENTRY(type, name, ...) [GGML_TYPE_##type] = {__VA_ARGS__},
static const struct format formats[GGML_TYPE_COUNT] = {FOR_EACH_FORMAT(FORMAT_ENTRY)};

static void extract_block(struct format format, const uint8_t *from, size_t lanes, size_t lane, uint8_t *to) {
    for (int offset = 0; offset < format.block_bytes;) {
        int width = format_field_bytes(format, offset);
        const uint8_t *field = from + offset * lanes + width * lane;
        if (width == 4) {
            uint32_t word;
            memcpy(&word, field, sizeof word);
            if (format.fifth_bits_at && offset == format.fifth_bits_at) SPREAD_FIFTH_BITS(word);
            memcpy(to + offset, &word, sizeof word);
        } else {
            to[offset] = field[0];
            to[offset + width - 1] = field[width - 1];
        }
        offset += width;
    }
}

void format_extract_row(enum ggml_type type, const uint8_t *panel, int lanes, int lane, size_t row_bytes,
                        uint8_t *row) {
    struct format format = formats[type];
    for (size_t at = 0; at < row_bytes; at += format.block_bytes) {
        extract_block(format, panel + at * lanes, lanes, lane, row + at);
    }
}
