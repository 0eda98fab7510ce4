#include "wire/vocabulary.h"

#include "base/alloc.h"
#include "base/op_forms.h"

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

// A type's name includes its geometry, and an op's its revision, so that neither passes for an older one.
static void name_of(enum list list, int number, char name[NAME_BYTES]) {
    if (list == LIST_OPS) {
        enum ggml_op op = (enum ggml_op)number;
        snprintf(name, NAME_BYTES, "%s%s", ggml_op_name(op), op_revision(op));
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
    write_varint(writer, version_number(ggml_version()));
    write_text(writer, ggml_commit());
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
    uint64_t ours = version_number(ggml_version());
    vocabulary->version = read_varint(reader);
    char commit[NAME_BYTES];
    read_text(reader, commit, sizeof commit);
    vocabulary->version_order = (vocabulary->version > ours) - (vocabulary->version < ours);
    vocabulary->is_same_build = !vocabulary->version_order && strcmp(commit, ggml_commit()) == 0;
    list_read(reader, LIST_TYPES, vocabulary->types);
    list_read(reader, LIST_OPS, vocabulary->ops);
    list_read(reader, LIST_UNARY_OPS, vocabulary->unary_ops);
    list_read(reader, LIST_GLU_OPS, vocabulary->glu_ops);
}

// The program's ggml may have words at the end of a list that the headers did not.
static int translate(const int16_t *translations, enum list list, int number) {
    return number >= 0 && number < list_lengths[list] ? translations[number] : WORD_UNKNOWN;
}

int vocabulary_type(const struct vocabulary *vocabulary, enum ggml_type type) {
    return translate(vocabulary->types, LIST_TYPES, (int)type);
}

int vocabulary_op(const struct vocabulary *vocabulary, const struct ggml_tensor *node, int32_t *parameters) {
    memcpy(parameters, node->op_params, sizeof node->op_params);
    if (node->op == GGML_OP_UNARY || node->op == GGML_OP_GLU) {
        parameters[0] = node->op == GGML_OP_GLU
                            ? translate(vocabulary->glu_ops, LIST_GLU_OPS, parameters[0])
                            : translate(vocabulary->unary_ops, LIST_UNARY_OPS, parameters[0]);
        if (parameters[0] == WORD_UNKNOWN) return WORD_UNKNOWN;
    }
    // An older ggml ignores a parameter or a source that it has not heard of.
    bool is_understood = vocabulary->is_same_build || vocabulary->version_order > 0 ||
                         op_suits_version(node, vocabulary->version);
    return is_understood ? translate(vocabulary->ops, LIST_OPS, (int)node->op) : WORD_UNKNOWN;
}
