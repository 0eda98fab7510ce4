"""`caravan serve`, through OpenAI's own client."""

import os
import re
import signal
import time
import urllib.request
from pathlib import Path

import pytest

from tests.support.faults import naming
from tests.support.lab import CLIENT_ENVIRONMENT, address_list
from tests.support.lan import DISCOVERY, announced_worker, make_lan
from tests.support.mock_hub import mock_hub
from tests.support.serving import LARGE_CACHE, attempt_plan, on_host, serve
from tools.process import child_pids


@pytest.mark.undisturbed
def test_discovered_workers_serve_a_chat_and_outlive_one_of_them(lab, dense):
    *hosts, here = make_lan(lab, 4)
    workers = {each.address: each for each in (announced_worker(lab, host, "-m", 100) for host in hosts)}
    options = ["--no-local", "--", *LARGE_CACHE, "--port", 8080]
    server = serve(lab, dense.path, *options, prefix=here.enter, env=DISCOVERY)
    assert server.url == "http://127.0.0.1:8080"
    assert all(f"{address} CPU" in server.process.log() for address in workers)
    on_host(here, lambda: server.assert_recites(dense))
    victim = server.placed_workers()[0]

    def kill_in_mid_answer():
        import httpx

        pieces = server.stream(30_000)
        text = "".join(next(pieces) for _ in range(5))
        workers[victim].kill()
        killed = time.monotonic()
        with pytest.raises(httpx.TransportError):
            for piece in pieces:
                text += piece
        assert dense.recital.strip().startswith(text.strip()[: len(dense.recital.strip())])
        return killed

    killed = on_host(here, kill_in_mid_answer)
    server.await_start()
    on_host(here, lambda: server.assert_recites(dense))
    seconds = time.monotonic() - killed
    print(f"answered again after {seconds:.1f} s")
    assert seconds < 15
    assert re.search(naming(workers[victim]), server.process.log())
    assert len(set(server.placed_workers()) - {victim}) == 2


@pytest.mark.heavy
def test_an_idle_server_waits_for_enough_workers(lab, dense):
    workers = lab.workers(2, "-m", 100)
    server = serve(lab, dense.path, "--rpc", address_list(workers), "--", *LARGE_CACHE, "-sm", "tensor")
    assert "Predicted, split by tensor" in server.process.log()
    server.assert_recites(dense)
    workers[0].kill()
    server.process.await_log("waiting for workers")
    lab.worker("-m", 100, "-p", workers[0].port)
    server.await_start()
    server.assert_recites(dense)
    server.process.popen.kill()
    workers[1].await_no_sessions()


@pytest.mark.heavy
def test_a_server_that_aborts_is_started_again_unless_it_keeps_doing_so(lab, dense):
    server = serve(lab, dense.path, "--rpc", lab.worker().address)
    for attempt in range(3):
        if attempt:
            server.await_start()
            server.assert_recites(dense)
        (child,) = child_pids(server.process.pid)
        os.kill(child, signal.SIGABRT)
    assert server.process.popen.wait(60) == 1
    assert server.process.log().count("llama-server aborted; planning again") == 3
    assert "the model failed 3 times in a row" in server.process.log()


def test_a_model_from_the_hub_is_served_on_this_machine_until_a_signal(lab, dense, small):
    files = {"recital-Q8_0.gguf": dense.path.read_bytes(), "recital-Q4_K_M.gguf": b"not this one"}
    with mock_hub("camels/recital", files) as (address, downloads):
        lab.env |= {"MODEL_ENDPOINT": address, "LLAMA_CACHE": lab.folder / "hub"}
        missing = attempt_plan(lab, "camels/other", [])
        assert (missing.status, "cannot fetch camels/other" in missing.log) == (1, True)
        server = serve(lab, "camels/recital:Q8_0", "--", "-md", small("draft").path)
        assert downloads == ["recital-Q8_0.gguf"]
    assert server.placed_workers() == ["this machine"]
    assert re.search(r"\+ \d+ for the draft", server.process.log())
    server.assert_recites(dense)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url) as page:
        assert page.headers.get_content_type() == "text/html"

    children = child_pids(server.process.pid)
    server.process.popen.terminate()
    assert server.process.popen.wait(30) == 0
    assert len(children) == 2
    assert not [pid for pid in children if Path(f"/proc/{pid}").exists()]


def test_an_option_that_llama_server_rejects_ends_it(lab, dense):
    result = lab.caravan("serve", dense.path, "--", "--no-such-option", env=CLIENT_ENVIRONMENT)
    assert result.status == 1
    assert result.log.count("invalid argument: --no-such-option") == 1
