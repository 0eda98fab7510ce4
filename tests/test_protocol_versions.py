"""Ends of different protocols refuse each other by name. Their ggml may differ in what is not used."""

import struct

import pytest

from tests.support.sockets import Listener, exchange
from tests.test_ggml_versions import other_ggml

OURS = 1


def opening(version):
    return b"CRVN" + struct.pack("<H", version)


@pytest.mark.parametrize(("theirs", "side"), [(OURS - 1, "on that machine"), (OURS + 1, "here")])
def test_either_end_names_both_protocols_and_the_side_to_update(lab, dense, theirs, side):
    problem = f"it speaks Caravan protocol {theirs} and we speak {OURS}; update Caravan {side}"

    def serve(connection):
        connection.recv(4096)
        connection.sendall(opening(theirs) + bytes(1))

    other = Listener(lab, serve)
    assert lab.attempt([other], *dense.completion()).refusal() == f"worker {other.address}: {problem}"

    worker = lab.worker()
    assert exchange(worker, opening(theirs) + bytes(22)).startswith(opening(OURS))
    worker.process.await_log(problem)
    assert worker.sessions() == []


@pytest.mark.parametrize("unused", ["q4_0", "SSM_SCAN"])
def test_a_difference_that_the_model_does_not_touch_goes_unnoticed(lab, dense, unused):
    result = lab.attempt([lab.worker(env=other_ggml(lacks=unused))], *dense.completion())
    dense.assert_recited(result)
    assert result.complaints == []
