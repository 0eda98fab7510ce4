#include "wire/vocabulary.h"

#include "base/alloc.h"

#include <stdio.h>
#include <string.h>

#define NAME_BYTES 64
#define MAX_NAMES 1024

enum list { LIST_TYPES, LIST_OPS, LIST_UNARY_OPS, LIST_GLU_OPS, LIST_COUNT };

static const int list_lengths[LIST_COUNT] = {GGML_TYPE_COUNT, GGML_OP_COUNT, GGML_UNARY_OP_COUNT,
                                             GGML_GLU_OP_COUNT};

bool type_exists(uint64_t type) {
    return type < GGML_TYPE_COUNT && ggml_blck_size((enum ggml_type)type) > 0;
}

// A type's name includes its geometry, so that a changed block format does not pass for the old one.
static void name_of(enum list list, int number, char name[NAME_BYTES]) {
    if (list == LIST_OPS) {
        snprintf(name, NAME_BYTES, "%s", ggml_op_name((enum ggml_op)number));
    } else if (list == LIST_UNARY_OPS) {
        snprintf(name, NAME_BYTES, "%s", ggml_unary_op_name((enum ggml_unary_op)number));
    } else if (list == LIST_GLU_OPS) {
        snprintf(name, NAME_BYTES, "%s", ggml_glu_op_name((enum ggml_glu_op)number));
    } else if (type_exists((uint64_t)number)) {
        enum ggml_type type = (enum ggml_type)number;
        snprintf(name, NAME_BYTES, "%s/%d/%zu", ggml_type_name(type), (int)ggml_blck_size(type),
                 ggml_type_size(type));
    } else {
        name[0] = '\0';
    }
}

void vocabulary_write(struct writer *writer) {
    for (enum list list = 0; list < LIST_COUNT; list++) {
        write_varint(writer, (uint64_t)list_lengths[list]);
        for (int number = 0; number < list_lengths[list]; number++) {
            char name[NAME_BYTES];
            name_of(list, number, name);
            write_text(writer, name);
        }
    }
}

static void list_read(struct reader *reader, enum list list, int16_t *translations) {
    struct reader names = *reader;
    for (int ours = 0; ours < list_lengths[list]; ours++) {
        char wanted[NAME_BYTES];
        name_of(list, ours, wanted);
        translations[ours] = WORD_UNKNOWN;
        *reader = names;
        int count = (int)read_at_most(reader, MAX_NAMES);
        for (int theirs = 0; theirs < count; theirs++) {
            char name[NAME_BYTES];
            read_text(reader, name, sizeof name);
            if (*name && strcmp(name, wanted) == 0) translations[ours] = (int16_t)theirs;
        }
    }
}

void vocabulary_read(struct reader *reader, struct vocabulary *vocabulary) {
    list_read(reader, LIST_TYPES, vocabulary->types);
    list_read(reader, LIST_OPS, vocabulary->ops);
    list_read(reader, LIST_UNARY_OPS, vocabulary->unary_ops);
    list_read(reader, LIST_GLU_OPS, vocabulary->glu_ops);
}
