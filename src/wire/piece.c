#include "wire/piece.h"

void piece_write(struct writer *writer, const struct piece *piece) {
    const uint64_t fields[] = {piece->buffer,        piece->target.offset, piece->target.size,
                               piece->target.count,  piece->target.stride, piece->file,
                               piece->source.offset, piece->source.stride, piece->has_digest};
    for (size_t i = 0; i < COUNT_OF(fields); i++) write_varint(writer, fields[i]);
    write_text(writer, piece->tensor);
    if (piece->has_digest) write_bytes(writer, piece->digest.bytes, DIGEST_BYTES);
}

void piece_read(struct reader *reader, struct piece *piece) {
    *piece = (struct piece){.buffer = read_varint(reader)};
    piece->target.offset = read_at_most(reader, MAX_BUFFER_BYTES);
    piece->target.size = piece->source.size = read_at_most(reader, PIECE_BYTES);
    piece->target.count = piece->source.count = read_at_most(reader, PIECE_BYTES);
    piece->target.stride = read_at_most(reader, MAX_BUFFER_BYTES);
    piece->file = read_at_most(reader, MAX_MODEL_FILES - 1);
    piece->source.offset = read_at_most(reader, INT64_MAX / 2);
    piece->source.stride = read_at_most(reader, MAX_BUFFER_BYTES);
    piece->has_digest = read_at_most(reader, 1);
    read_text(reader, piece->tensor, sizeof piece->tensor);
    if (piece->has_digest) read_bytes(reader, piece->digest.bytes, DIGEST_BYTES);
    uint64_t size = extent_bytes(piece->target);
    bool rows_overlap =
        piece->target.count > 1 && MIN(piece->target.stride, piece->source.stride) < piece->target.size;
    if (size == 0 || size > PIECE_BYTES || rows_overlap) reader->failed = true;
}
