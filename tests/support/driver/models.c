// Commands on llama.cpp's models and contexts. The first argument of each is a slot that holds one of both.
#include "driver.h"

#include <llama.h>
#include <stdio.h>
#include <string.h>

#define MAX_TOKENS 8192

enum { SEQUENCE_TEXT, SEQUENCE_FILLER, SEQUENCE_COUNT };

static struct slot {
    struct llama_model *model;
    struct llama_context *context;
} slots[MAX_SLOTS];

static struct slot *slot_of(char **arguments) {
    return &slots[number(arguments[0], MAX_SLOTS)];
}

static const struct llama_vocab *vocabulary_of(const struct slot *slot) {
    return llama_model_get_vocab(slot->model);
}

static void decode(struct slot *slot, llama_seq_id sequence, const llama_token *tokens, int count) {
    llama_pos last = llama_memory_seq_pos_max(llama_get_memory(slot->context), sequence);
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = tokens[i];
        batch.pos[i] = last + 1 + i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = sequence;
        batch.logits[i] = (int8_t)(i == count - 1);
    }
    require(llama_decode(slot->context, batch) == 0, "cannot decode");
    llama_batch_free(batch);
}

// PATH layer|tensor
static void load(char **arguments) {
    struct llama_model_params parameters = llama_model_default_params();
    if (strcmp(arguments[2], "tensor") == 0) parameters.split_mode = LLAMA_SPLIT_MODE_TENSOR;
    slot_of(arguments)->model = llama_model_load_from_file(arguments[1], parameters);
    require(slot_of(arguments)->model, "cannot load the model");
}

static void unload(char **arguments) {
    llama_model_free(slot_of(arguments)->model);
}

// CELLS FLASH_ATTENTION
static void open_context(char **arguments) {
    struct slot *slot = slot_of(arguments);
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = parameters.n_batch = (uint32_t)number(arguments[1], MAX_TOKENS);
    parameters.flash_attn_type =
        number(arguments[2], 2) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    parameters.n_seq_max = SEQUENCE_COUNT;
    parameters.kv_unified = true;
    parameters.n_threads = parameters.n_threads_batch = 1;
    slot->context = llama_init_from_model(slot->model, parameters);
    require(slot->context, "cannot make the context");
}

static void close_context(char **arguments) {
    llama_free(slot_of(arguments)->context);
}

// COUNT: takes up cells of the cache with another sequence, which lengthens attention but not the text.
static void fill(char **arguments) {
    static const llama_token tokens[MAX_TOKENS];
    decode(slot_of(arguments), SEQUENCE_FILLER, tokens, (int)number(arguments[1], MAX_TOKENS));
}

// TEXT: starts the text anew. Does not wait for the result.
static void prompt(char **arguments) {
    struct slot *slot = slot_of(arguments);
    llama_token tokens[MAX_TOKENS];
    int count = llama_tokenize(vocabulary_of(slot), arguments[1], (int)strlen(arguments[1]), tokens,
                               MAX_TOKENS, true, false);
    require(count > 0, "cannot tokenize");
    llama_memory_seq_rm(llama_get_memory(slot->context), SEQUENCE_TEXT, -1, -1);
    decode(slot, SEQUENCE_TEXT, tokens, count);
}

// DISTANCE: moves the whole text to later positions, which rotates the cached keys as a context shift does.
static void shift(char **arguments) {
    llama_memory_seq_add(llama_get_memory(slot_of(arguments)->context), SEQUENCE_TEXT, -1, -1,
                         (llama_pos)number(arguments[1], MAX_TOKENS));
}

// COUNT: that many greedy tokens.
static void generate(char **arguments) {
    struct slot *slot = slot_of(arguments);
    struct llama_sampler *greedy = llama_sampler_init_greedy();
    for (size_t left = number(arguments[1], MAX_TOKENS); left; left--) {
        llama_token token = llama_sampler_sample(greedy, slot->context, -1);
        char piece[64];
        int length = llama_token_to_piece(vocabulary_of(slot), token, piece, sizeof piece, 0, true);
        for (int i = 0; i < length; i++) putchar(piece[i] >= ' ' && piece[i] <= '~' ? piece[i] : '?');
        decode(slot, SEQUENCE_TEXT, &token, 1);
    }
    llama_synchronize(slot->context);
    llama_sampler_free(greedy);
}

// The last logits, exactly.
static void logits(char **arguments) {
    struct slot *slot = slot_of(arguments);
    const float *values = llama_get_logits_ith(slot->context, -1);
    for (int i = 0; i < llama_vocab_n_tokens(vocabulary_of(slot)); i++) printf("%.9g ", values[i]);
}

const struct command model_commands[] = {{"load", 3, load},
                                         {"unload", 1, unload},
                                         {"open_context", 3, open_context},
                                         {"close_context", 1, close_context},
                                         {"fill", 2, fill},
                                         {"prompt", 2, prompt},
                                         {"shift", 2, shift},
                                         {"generate", 2, generate},
                                         {"logits", 1, logits},
                                         {0}};
