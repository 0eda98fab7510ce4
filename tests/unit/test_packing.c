// Packed writes and narrowed floats.
#include "base/alloc.h"
#include "check.h"
#include "wire/narrowing.h"
#include "wire/shadows.h"

#include <math.h>
#include <string.h>

#define MAX_WORDS 20000

static struct error error;
static uint64_t seed = 2;

static size_t round_trip(const float *words, size_t count, const float *shadow, size_t shadow_count) {
    static float unpacked[MAX_WORDS];
    struct writer packed = {0};
    size_t size = count * sizeof(float);
    size_t shadow_size = shadow_count * sizeof(float);
    pack((const uint8_t *)words, size, (const uint8_t *)shadow, shadow_size, &packed);
    memset(unpacked, 0xee, sizeof unpacked);
    if (shadow) memcpy(unpacked, shadow, shadow_size);
    CHECK_OK(unpack(packed.data, packed.size, (uint8_t *)unpacked, size, shadow_size, &error));
    CHECK(memcmp((const uint8_t *)unpacked, (const uint8_t *)words, size) == 0);
    CHECK(unpack(packed.data, packed.size - 1, (uint8_t *)unpacked, size, shadow_size, &error) ==
          STATUS_INVALID);
    CHECK(unpack(packed.data, packed.size, (uint8_t *)unpacked, size - 4, shadow_size, &error) ==
          STATUS_INVALID);
    size_t packed_size = packed.size;
    writer_free(&packed);
    return packed_size;
}

static void test_packing(void) {
    static float now[MAX_WORDS];
    static float before[MAX_WORDS];
    for (int round = 0; round < 2000; round++) {
        size_t count = (size_t)random_between(&seed, 1, 300);
        for (size_t i = 0; i < 300; i++) {
            before[i] = (float)random_between(&seed, 0, 3);
            now[i] =
                i && random_between(&seed, 0, 9) ? (round % 2 ? now[i - 1] : before[i]) : random_float(&seed);
        }
        round_trip(now, count, before, (size_t)random_between(&seed, 0, 300));
    }
    for (size_t i = 0; i < MAX_WORDS; i++) now[i] = i < 12345 ? 0 : -INFINITY;
    CHECK(round_trip(now, MAX_WORDS, NULL, 0) < 32);
    // Several sequences share one cache, and one more cell opens.
    for (size_t i = 0; i < MAX_WORDS; i++) now[i] = before[i] = random_between(&seed, 0, 3) ? -INFINITY : 0;
    before[777] = -INFINITY;
    now[777] = 0;
    CHECK(round_trip(now, MAX_WORDS, before, MAX_WORDS) < 64);
    for (size_t i = 0; i < MAX_WORDS; i++) now[i] = random_float(&seed);
    CHECK(round_trip(now, MAX_WORDS, before, MAX_WORDS) <= sizeof now + 4);
    // A run may not reach past the shadow, into bytes that the two ends do not share.
    CHECK(unpack((const uint8_t[]){2 << 2 | 2}, 1, (uint8_t *)now, 8, 4, &error) == STATUS_INVALID);
}

// The two ends' shadows stay alike through writes of any size to more places than there are shadows.
static void test_shadows(void) {
    enum { PLACES = SHADOW_COUNT + 4, WORDS = 200 };
    static uint32_t places[PLACES][WORDS];
    struct shadows sender = {0};
    struct shadows receiver = {0};
    struct writer packed = {0};
    for (int round = 0; round < 5000; round++) {
        uint64_t place = random_next(&seed) % PLACES;
        for (int64_t changes = random_between(&seed, 0, 30); changes; changes--)
            places[place][random_next(&seed) % WORDS] = (uint32_t)random_between(&seed, 0, 2);
        const uint8_t *written = (const uint8_t *)places[place];
        size_t size = (size_t)random_between(&seed, 1, WORDS) * PACKING_WORD_BYTES;
        size_t total_size = round % 20 ? size : MAX_MESSAGE_BYTES;
        uint64_t number =
            shadows_pack(&sender, (struct location){1, place}, written, size, total_size, &packed);
        struct message message = {.payload = packed.data, .payload_size = packed.size};
        const uint8_t *arrived = NULL;
        CHECK_OK(shadows_unpack(&receiver, number, &message, size, &arrived, &error));
        CHECK(memcmp(arrived, written, size) == 0);
    }
    writer_free(&packed);
    shadows_clear(&sender);
    shadows_clear(&receiver);
}

static void test_narrowing(enum wire_type type, float tolerance) {
    enum { MAX_COUNT = 1000 };
    static const float magnitudes[] = {0, 1e-20f, 1, 1e6f, 1e30f};
    for (size_t count = 1; count < MAX_COUNT; count += 37) {
        float magnitude = magnitudes[count % COUNT_OF(magnitudes)];
        float values[MAX_COUNT];
        float widened[MAX_COUNT];
        for (size_t i = 0; i < count; i++) values[i] = magnitude * random_float(&seed);
        values[count / 2] = -INFINITY;
        uint8_t *narrowed = alloc_zeroed(narrowed_size(type, count * sizeof(float)), 1);
        narrow(type, values, count * sizeof(float), narrowed);
        widen(type, narrowed, count * sizeof(float), widened);
        for (size_t i = 0; i < count; i++)
            CHECK(widened[i] == values[i] || fabsf(widened[i] - values[i]) <= tolerance * magnitude);
        values[0] = NAN;
        narrow(type, values, count * sizeof(float), narrowed);
        widen(type, narrowed, count * sizeof(float), widened);
        CHECK(isnan(widened[0]));
        free(narrowed);
    }
}

int main(void) {
    test_packing();
    test_shadows();
    test_narrowing(WIRE_EXACT, 0);
    test_narrowing(WIRE_F16, 0x1p-11f);
    test_narrowing(WIRE_Q8, 0.501f / 127);
    CHECK(narrowed_size(WIRE_F16, 8192) < 4200 && narrowed_size(WIRE_Q8, 8192) < 2400);
    return 0;
}
