"""How many threads a worker takes when it is not told."""

import os

from tests.support.privileged import group_limit


def default_threads(lab, prefix=()):
    worker = lab.start([lab.caravan_path, "worker", "-p", "0", "-d", "CPU"], prefix=prefix)
    return int(worker.await_log(r"(\d+) threads?,")[1])


def test_threads_keep_to_the_allowed_cores(lab):
    allowed = os.sched_getaffinity(0)
    assert 1 <= default_threads(lab) <= len(allowed)
    assert default_threads(lab, ["taskset", "--cpu-list", str(max(allowed))]) == 1


def test_threads_keep_to_a_control_groups_quota(lab):
    # Nine tenths of the default period.
    assert default_threads(lab, group_limit(lab, "cpu", "cpu.cfs_quota_us", "cpu.max", 90_000)) == 1
