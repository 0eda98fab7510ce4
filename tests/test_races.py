"""Short runs that between them use every thread. `make races` runs them under ThreadSanitizer."""

import pytest

from tests.support.faults import DEADLINE, naming
from tests.support.lab import TCP
from tests.support.sockets import Relay
from tests.support.stepper import Stepper
from tests.support.store import Store
from tools.programs import BUILD_DIR

# Heartbeats then come often enough to meet everything else.
BRISK = {DEADLINE: 15}


@pytest.mark.parametrize(("split", "link"), [("layer", "tcp"), ("tensor", "shm")])
def test_loading_generating_and_leaving(lab, small, split, link):
    draft, env = small("draft"), BRISK | {"CARAVAN_TRANSPORT": link}
    workers = [Store(lab, f"store{index}").worker("-t", 2, env=env) for index in range(2)]
    client = Stepper(lab, workers, env=env)
    for _ in range(2):
        assert client.begin(draft, split=split).generate(4) == draft.recital[:4]
        assert lab.caravan("status", "--rpc", workers[0].address).status == 0
        client.end()
    for worker in workers:
        worker.await_no_sessions()
    assert client.leave() == (0, "")


def test_two_devices_in_a_session_that_is_cut_off_and_then_killed(lab, small):
    draft = small("draft")
    mock = {"GGML_BACKEND_PATH": BUILD_DIR / "tests" / "libmock-gpu.so"}
    worker = lab.worker("-t", 2, device="CPU,Mock0", env=BRISK | mock)
    relay = Relay(lab, worker)
    client = Stepper(lab, [relay], env=BRISK | TCP).begin(draft)
    client.send("generate", 0, 8)
    with relay.cut(by_reset=True):
        client.process.await_log("no contact with")
    assert client.answer() == draft.recital[:8]
    assert Stepper(lab, [worker]).free_mib() > 0
    with relay.cut(by_reset=True):
        worker.kill()
        worker.process.popen.wait()
        lab.worker("-p", worker.port)
    client.process.await_log(naming(relay))
