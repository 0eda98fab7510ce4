// When a load turns from the disk to the link.
#include "base/alloc.h"
#include "base/clock.h"
#include "check.h"
#include "worker/pacing.h"

#define READERS 4

static void read_on_each(struct pacing *pacing, int64_t elapsed_ns) {
    for (int i = 0; i < READERS; i++) pacing_note_disk(pacing, MIB, elapsed_ns, READERS);
}

static void test_one_stall_says_nothing(void) {
    struct pacing pacing = {0};
    pacing_note_pull(&pacing, 100 * MIB, SECOND_NS);
    read_on_each(&pacing, 10 * SECOND_NS);
    for (int round = 0; round < 1000; round++) {
        CHECK(!pacing_prefers_link(&pacing, MIB));
        read_on_each(&pacing, 10 * MILLISECOND_NS);
    }
}

// The disk gives 4 MiB a second.
static void test_the_faster_one_wins(uint64_t link_mib, bool link_wins) {
    struct pacing pacing = {0};
    pacing_note_pull(&pacing, link_mib * MIB, SECOND_NS);
    for (int round = 0; round < 4; round++) read_on_each(&pacing, SECOND_NS);
    CHECK(pacing_prefers_link(&pacing, MIB) == link_wins);
}

int main(void) {
    test_one_stall_says_nothing();
    test_the_faster_one_wins(5, true);
    test_the_faster_one_wins(3, false);
    return 0;
}
