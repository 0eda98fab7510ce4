"""How little a token costs on the wire."""

import pytest

from tests.support.stepper import Stepper
from tools.traffic import DEBUG, Traffic

INPUTS = ("WRITE", "WRITE_PACKED")


def repeated_steps(lab, model, workers, **options):
    """The client's traffic for each token but the first two, which bring new graphs and masks."""
    return Stepper(lab, workers).begin(model, **options).recite_in_steps(model)[2:]


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_a_repeated_step_sends_under_1_kb_of_commands_and_waits_once(lab, small, name, count):
    for step in repeated_steps(lab, small(name), lab.workers(count)):
        assert 0 < step.size() - step.size(*INPUTS) < 1000
        assert not step.messages("GRAPH", "QUERY")
        assert len(step.messages("READ")) == 1
        assert step.waits <= 1


@pytest.mark.parametrize(("split", "flash_attention"), [("layer", True), ("layer", False), ("tensor", True)])
def test_a_long_context_costs_no_more_bytes_a_token(lab, small, split, flash_attention):
    draft = small("draft")

    def bytes_a_token(filled):
        """From the client, and from each worker."""
        # Layers go by free memory, and equal thirds would leave it to rounding whether each worker gets one.
        workers = [lab.worker("-m", mib, env=DEBUG) for mib in (2000, 2050, 2100)]
        client = Stepper(lab, workers)
        client.begin(draft, split=split, cells=2048, filled=filled, flash_attention=flash_attention)
        said = client.generate(2)
        senders = [client.process, *workers]
        before = [Traffic(sender.log()).size() for sender in senders]
        assert said + client.generate(30) == draft.recital
        return [
            (Traffic(sender.log()).size() - size) / 30 for sender, size in zip(senders, before, strict=True)
        ]

    assert bytes_a_token(filled=1800) == pytest.approx(bytes_a_token(filled=0), abs=64)


@pytest.mark.parametrize("count", [2, 3])
def test_a_tensor_split_takes_one_flush_for_each_worker_and_one_round_trip(lab, small, transport, count):
    workers = lab.workers(count)
    steps = repeated_steps(lab, small("draft"), workers, split="tensor")
    assert max(step.round_trips for step in steps) == 1
    assert not any(step.messages("GRAPH", "PEER_DATA") for step in steps)
    # Whenever the client is held up for a millisecond, a timer flushes too.
    assert {worker.address: 1 for worker in workers} in [step.flushes for step in steps]


def test_activations_are_exact_by_default(lab, dense, transport):
    workers = lab.workers(3)
    whole, split = (Stepper(lab, some).begin(dense) for some in (workers[:1], workers))
    assert whole.generate(8) == split.generate(8)
    assert whole.logits() == split.logits()


@pytest.mark.parametrize("split", ["layer", "tensor"])
@pytest.mark.parametrize("count", [2, 3])
def test_a_narrower_wire_type_shrinks_activations_and_keeps_the_tokens(lab, dense, split, count):
    def bytes_between_workers(wire_type):
        workers = lab.workers(count, env=DEBUG)
        dense.recite(lab, workers, "-sm", split, env={"CARAVAN_WIRE_TYPE": wire_type})
        return sum(Traffic(worker.log()).size("PEER_DATA") for worker in workers)

    exact = bytes_between_workers(None)
    assert bytes_between_workers("f16") / exact == pytest.approx(0.5, abs=0.03)
    assert bytes_between_workers("q8") / exact == pytest.approx(0.28, abs=0.03)
