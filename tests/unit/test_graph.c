// A graph survives flattening, encoding, patching and inflating; one with a bad field does not.
#include "check.h"
#include "wire/flatten.h"
#include "wire/inflate.h"

#include <ggml-alloc.h>
#include <string.h>

static struct error error;
static ggml_backend_buffer_t buffers[2];
static const struct buffer_table table = {buffers, 2, NULL};

static bool locate(const struct ggml_tensor *tensor, const void *context, struct location *location) {
    (void)context;
    *location =
        (struct location){1, (uintptr_t)tensor->data - (uintptr_t)ggml_backend_buffer_get_base(buffers[1])};
    return tensor->buffer == buffers[1];
}

static void check_same(const struct ggml_tensor *a, const struct ggml_tensor *b) {
    CHECK(a->type == b->type && a->data == b->data && ggml_are_same_shape(a, b) &&
          ggml_are_same_stride(a, b));
    CHECK(a->view_offs == b->view_offs && !a->view_src == !b->view_src);
}

static void test_round_trip(const struct ggml_cgraph *graph, const struct flat_graph *flat) {
    struct writer bytes = {0};
    struct flat_graph decoded = {0};
    struct inflated_graph inflated = {0};
    flat_graph_encode(flat, NULL, &bytes);
    CHECK_OK(flat_graph_decode(bytes.data, bytes.size, flat->count, NULL, &decoded, &error));
    CHECK_OK(inflate_graph(&decoded, &table, true, &inflated, &error));
    CHECK(inflated.graph->node_count == graph->node_count);
    for (int i = 0; i < graph->node_count; i++) {
        const struct ggml_tensor *ours = graph->nodes[i];
        const struct ggml_tensor *theirs = inflated.graph->nodes[i];
        check_same(ours, theirs);
        CHECK(ours->op == theirs->op &&
              memcmp(ours->op_params, theirs->op_params, sizeof ours->op_params) == 0);
        CHECK(graph_use_count(graph, ours) == graph_use_count(inflated.graph, theirs));
        for (int s = 0; s < GGML_MAX_SRC; s++) {
            CHECK(!ours->src[s] == !theirs->src[s]);
            if (ours->src[s]) check_same(ours->src[s], theirs->src[s]);
        }
    }
    inflated_graph_free(&inflated);

    struct flat_graph patched = {0};
    decoded.records[1].at.offset -= 64;
    bytes.size = 0;
    flat_graph_encode(&decoded, flat, &bytes);
    CHECK(bytes.size <= 4);
    CHECK_OK(flat_graph_decode(bytes.data, bytes.size, flat->count, flat, &patched, &error));
    CHECK(flat_graph_distance(&patched, &decoded, SIZE_MAX) == 0 &&
          flat_graph_distance(&patched, flat, SIZE_MAX) == 1);
    flat_graph_free(&patched);
    CHECK(flat_graph_decode(bytes.data, bytes.size, flat->count + 1, flat, &patched, &error) ==
          STATUS_INVALID);
    CHECK(flat_graph_decode(bytes.data, bytes.size, 1, NULL, &patched, &error) == STATUS_INVALID);
    CHECK(flat_graph_decode(bytes.data, bytes.size, MAX_GRAPH_TENSORS + 1, NULL, &patched, &error) ==
          STATUS_TOO_LARGE);
    flat_graph_free(&decoded);
    writer_free(&bytes);
}

static void refuses(const struct flat_graph *flat, uint64_t *field, uint64_t value, const char *cause) {
    uint64_t original = *field;
    *field = value;
    struct inflated_graph inflated = {0};
    CHECK_THAT(inflate_graph(flat, &table, true, &inflated, &error) != STATUS_OK, "accepted despite: %s",
               cause);
    CHECK_THAT(strstr(error.text, cause), "'%s' lacks '%s'", error.text, cause);
    *field = original;
}

static void test_bad_fields(const struct flat_graph *flat) {
    struct tensor_record *weight = &flat->records[0];
    struct tensor_record *product = &flat->records[2];
    struct tensor_record *view = &flat->records[3];
    CHECK(product->op == GGML_OP_MUL_MAT && view->op == GGML_OP_VIEW);
    refuses(flat, &weight->type, GGML_TYPE_COUNT, "unknown type");
    refuses(flat, &weight->type, 4, "unknown type"); // retired
    refuses(flat, &weight->counts[0], 33, "whole blocks");
    refuses(flat, &weight->counts[1], UINT64_MAX, "impossible shape");
    refuses(flat, &weight->counts[1], 7, "do not agree");
    refuses(flat, &weight->strides[1], 1 << 20, "exceed a buffer");
    refuses(flat, &weight->strides[1], -(uint64_t)34, "impossible stride");
    refuses(flat, &weight->at.offset, -(uint64_t)64, "exceed a buffer");
    refuses(flat, &weight->at.buffer, 0, "no buffer");
    refuses(flat, &weight->at.buffer, 2, "no buffer");
    refuses(flat, &product->at.offset, product->at.offset + 1, "misaligned");
    refuses(flat, &product->op, GGML_OP_COUNT, "unknown op");
    refuses(flat, &product->op, GGML_OP_MAP_CUSTOM1, "custom ops");
    refuses(flat, &product->sources[0], REFERENCE_SELF, "does not precede");
    refuses(flat, &product->sources[0], 4, "does not precede");
    refuses(flat, &product->sources[1], 0, "missing");
    refuses(flat, &view->view_of, REFERENCE_SELF, "does not precede");
    refuses(flat, &view->at.offset, 0, "outside the tensor it views");
}

// Whatever is accepted lies inside the buffer.
static void test_random_damage(const struct flat_graph *flat) {
    uint64_t seed = 3;
    int accepted = 0;
    for (int round = 0; round < 20000; round++) {
        struct flat_graph damaged = flat_graph_copy(flat);
        uint64_t *word = (uint64_t *)damaged.records + random_next(&seed) % (flat->count * RECORD_WORDS);
        *word = round % 2 ? *word ^ (uint64_t)1 << random_next(&seed) % 64 : random_next(&seed) % 130;
        struct inflated_graph inflated = {0};
        accepted += inflate_graph(&damaged, &table, true, &inflated, &error) == STATUS_OK;
        for (size_t i = 0; i < inflated.tensor_count; i++) {
            struct location at;
            const struct ggml_tensor *tensor = &inflated.tensors[i];
            CHECK(ggml_is_empty(tensor) ||
                  (locate(tensor, NULL, &at) && at.offset + ggml_nbytes(tensor) <= buffers[1]->size));
        }
        inflated_graph_free(&inflated);
        flat_graph_free(&damaged);
    }
    CHECK(accepted > 0 && accepted < 20000);
}

static uint64_t random_word(uint64_t *seed) {
    return random_between(seed, 0, 1) ? random_next(seed) >> random_between(seed, 0, 63)
                                      : -(random_next(seed) % 3);
}

// Any words survive, whole or as a patch, also at the end of a chain of patches; a patch costs only its
// changes.
static void test_random_patches(void) {
    uint64_t seed = 4;
    struct writer bytes = {0};
    for (size_t count = 1; count < 40; count++) {
        struct flat_graph sent = {alloc_zeroed(count, sizeof *sent.records), count};
        struct flat_graph kept = flat_graph_copy(&sent);
        for (int round = 0; round < 50; round++) {
            struct flat_graph next = flat_graph_copy(&sent);
            size_t changes = random_next(&seed) % (round % 5 ? 4 : count * RECORD_WORDS);
            for (size_t i = 0; i < changes; i++)
                ((uint64_t *)next.records)[random_next(&seed) % (count * RECORD_WORDS)] = random_word(&seed);
            bool whole = round % 10 == 0;
            struct flat_graph received = {0};
            bytes.size = 0;
            flat_graph_encode(&next, whole ? NULL : &sent, &bytes);
            CHECK(whole || bytes.size <= 12 * changes);
            CHECK_OK(
                flat_graph_decode(bytes.data, bytes.size, count, whole ? NULL : &kept, &received, &error));
            CHECK(memcmp(received.records, next.records, count * sizeof *next.records) == 0);
            flat_graph_free(&sent);
            flat_graph_free(&kept);
            sent = next;
            kept = received;
        }
        flat_graph_free(&sent);
        flat_graph_free(&kept);
    }
    writer_free(&bytes);
}

int main(void) {
    CHECK_OK(ggml_abi_check(&error));
    struct ggml_context *context = ggml_init((struct ggml_init_params){.mem_size = MIB, .no_alloc = true});
    struct ggml_tensor *weight = ggml_new_tensor_2d(context, GGML_TYPE_Q8_0, 64, 8);
    struct ggml_tensor *product =
        ggml_mul_mat(context, weight, ggml_new_tensor_2d(context, GGML_TYPE_F32, 64, 3));
    struct ggml_tensor *row = ggml_view_1d(context, product, 8, 32);
    struct ggml_tensor *scaled = ggml_scale(context, ggml_add(context, product, row), -0.5f);
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, ggml_cast(context, ggml_silu(context, scaled), GGML_TYPE_F16));
    buffers[1] = ggml_backend_alloc_ctx_tensors_from_buft(context, ggml_backend_cpu_buffer_type());

    struct writer names = {0};
    struct vocabulary vocabulary;
    vocabulary_write(&names);
    vocabulary_read(&(struct reader){.at = names.data, .left = names.size}, &vocabulary);
    struct flattener flattener = {.vocabulary = &vocabulary, .locate = locate};
    CHECK_OK(flatten_graph(&flattener, graph, &error));
    test_round_trip(graph, &flattener.graph);
    test_bad_fields(&flattener.graph);
    test_random_damage(&flattener.graph);
    test_random_patches();

    // A slice brings its direct sources and nothing further back.
    struct ggml_cgraph slice = graph_slice(graph, 3, 2);
    CHECK_OK(flatten_graph(&flattener, &slice, &error));
    CHECK(flattener.graph.count == 3 && flattener.graph.records[0].op == GGML_OP_NONE);
    test_round_trip(&slice, &flattener.graph);

    vocabulary.unary_ops[GGML_UNARY_OP_SILU] = WORD_UNKNOWN;
    CHECK(flatten_graph(&flattener, graph, &error) == STATUS_UNSUPPORTED && strstr(error.text, "SILU"));

    flattener_free(&flattener);
    writer_free(&names);
    ggml_backend_buffer_free(buffers[1]);
    ggml_free(context);
    return 0;
}
