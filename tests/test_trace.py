"""CARAVAN_TRACE, and the overlap of micro-batches that it shows."""

import json
from collections import defaultdict

import pytest

from tests.support.stepper import Stepper
from tools.models import model as real_model

TRACE = {"CARAVAN_TRACE": "trace.json"}


def read_spans(lab):
    """The (start, end) of the spans under each (process, thread, span) name."""
    events = json.loads((lab.folder / "trace.json").read_text())
    names = {(e["name"], e["pid"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    spans = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            process = names["process_name", event["pid"], 0]
            thread = names["thread_name", event["pid"], event["tid"]]
            assert event["dur"] >= 0
            spans[process, thread, event["name"]].append((event["ts"], event["ts"] + event["dur"]))
    return dict(spans)


@pytest.mark.undisturbed
def test_a_trace_has_the_client_and_every_worker_on_one_clock(lab, dense):
    workers = lab.workers(2)
    dense.recite(lab, workers, "-sm", "tensor", env=TRACE)
    spans = read_spans(lab)
    assert spans["client", "RPC0", "wait for reply"]
    for rank, worker in enumerate(workers):
        queued, ran = spans["client", f"RPC{rank}", "queue graph"], spans[worker.address, f"RPC{rank}", "RUN"]
        assert len(queued) == len(ran) > len(dense.recital)
        assert spans[worker.address, f"RPC{rank}", "SUM"]
        # In microseconds: the clocks are aligned to within a round trip.
        assert min(run[0] - queue[0] for queue, run in zip(queued, ran, strict=True)) == pytest.approx(
            0, abs=10_000
        )


def test_the_trace_of_a_killed_program_is_whole(lab, dense):
    worker = lab.worker()
    client = Stepper(lab, [worker], env=TRACE).begin(dense)
    client.recite(dense)
    client.process.popen.kill()
    client.process.popen.wait()
    assert len(read_spans(lab)[worker.address, "RPC0", "RUN"]) >= len(dense.recital)


@pytest.mark.parametrize("devices", [["CPU", "CPU"], ["CPU,CPU"]], ids=["two-workers", "one-worker"])
@pytest.mark.heavy
def test_micro_batches_of_a_prompt_overlap(lab, devices):
    workers, batches = [lab.worker(device=device) for device in devices], 6
    sizes = ["-p", 32 * batches, "-ub", 32, "-n", 0, "-r", 1, "-t", 1, "--no-warmup"]
    lab.run(workers, "llama-bench", "-m", real_model(), *sizes, env=TRACE)
    spans = read_spans(lab)
    first, second = spans[workers[0].address, "RPC0", "RUN"], spans[workers[-1].address, "RPC1", "RUN"]
    assert len(first) == len(second) == batches
    overlaps = [next_start < end for (next_start, _), (_, end) in zip(first[1:], second, strict=False)]
    # Without pipelining there are none. A busy machine can hold the first worker up for one.
    assert overlaps.count(False) <= 1
