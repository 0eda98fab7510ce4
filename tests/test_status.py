"""`caravan status`, and a worker's metrics."""

import json
import os
import re
import signal
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.faults import frozen
from tests.support.lab import TCP, address_list
from tests.support.privileged import make_network, worker_on
from tests.support.sockets import closed_address
from tests.support.stepper import Stepper
from tests.test_devices import MOCK_GPU
from tools.hit_rates import hit_rates
from tools.process import poll

MIB = 1 << 20

fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def status_of(lab, workers, **options):
    result = lab.caravan("status", "--json", "--rpc", address_list(workers), **options)
    assert (result.status, result.log) == (0, "")
    return json.loads(result.output)


def metrics_url(worker):
    return re.search(r"metrics: (\S+)", worker.log())[1]


def scrape(worker):
    with fetch(metrics_url(worker), timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {sample.name: sample for family in families for sample in family.samples}


def test_devices_sessions_and_links_are_shown_even_while_a_session_is_frozen(lab):
    busy, idle = lab.worker("-m", 300), lab.worker("--no-cache", env=TCP)
    assert Stepper(lab, [busy]).ask("allocate", 0, "RPC0", 100) == "granted"
    (process,) = busy.sessions()
    lab.cleanup.enter_context(frozen(process))

    cluster = status_of(lab, [busy, idle])
    first, second = cluster["workers"]
    (device,), (session,) = first["devices"], first["sessions"]
    assert [device[f"{kind}_bytes"] // MIB for kind in ("total", "allocated")] == [300, 100]
    assert device["free_bytes"] == device["total_bytes"] - device["allocated_bytes"]
    assert (session["client"], session["process"]) == ("127.0.0.1", process)
    assert session["allocated_bytes"] == device["allocated_bytes"]
    assert (second["sessions"], second["store"], idle.sessions()) == ([], None, [])
    assert [(link["from"], link["to"], link["transport"]) for link in cluster["links"]] == [
        (None, busy.address, "shared memory"),
        (None, idle.address, "tcp"),
        (busy.address, idle.address, "tcp"),
    ]

    assert status_of(lab, [idle, busy], env=TCP)["links"][2]["transport"] == "tcp"

    text = lab.caravan("status", "--rpc", address_list([busy, idle])).output
    assert "CPU      100 of 300 MiB allocated" in text
    assert f"session  100 MiB for 127.0.0.1, process {process}" in text
    assert re.search(rf"this machine +{busy.address} +shared memory +[\d.]+ ms", text)


def test_the_store_s_use_is_shown_whatever_its_folder_is_called(lab, dense):
    folder = lab.folder / os.fsdecode(b'"caf\xe9"\n')
    worker = lab.worker("--cache-dir", folder, "--cache-size", 50)
    dense.recite(lab, [worker], env=TCP)
    worker.await_no_sessions()
    store = status_of(lab, [worker])["workers"][0]["store"]
    assert '"caf?"?' in store["path"]
    assert store["cap_bytes"] == 50 * MIB
    assert (
        store["used_bytes"] >= sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) > 1000
    )


def test_latency_is_that_of_each_link(lab):
    here, *others = make_network(lab, 3, delay_ms=10).hosts
    workers = [worker_on(lab, others[0]), worker_on(lab, others[0]), worker_on(lab, others[1])]
    links = status_of(lab, workers, prefix=here.enter)["links"]
    assert [link["transport"] for link in links] == ["tcp"] * 3 + ["shared memory"] + ["tcp"] * 2
    assert all(link["round_trip_us"] >= 20_000 for link in links if link["transport"] == "tcp")
    assert links[3]["round_trip_us"] < 20_000


def test_a_listed_worker_that_is_down_is_shown_and_sets_the_status(lab):
    dead = closed_address(lab)
    result = lab.caravan("status", "--json", "--rpc", f"{dead},{lab.worker().address}")
    down, up = json.loads(result.output)["workers"]
    assert down == {"address": dead, "found_by": "named", "error": "cannot connect (Connection refused)"}
    assert (result.status, "error" in up) == (1, False)


def test_watching_shows_a_worker_go(lab):
    worker = lab.worker()
    watcher = lab.start([lab.caravan_path, "status", "--watch", "--json", "--rpc", worker.address])
    assert json.loads(watcher.await_log(r".*\n")[0])["workers"][0]["devices"]
    worker.kill()
    assert "error" in json.loads(watcher.await_log(r'.*"error".*\n')[0])["workers"][0]


def test_metrics_are_on_loopback_and_count_what_happens(lab):
    worker = lab.worker("--metrics", 0, "-m", 300)
    assert metrics_url(worker).startswith("http://127.0.0.1:")
    assert scrape(worker)["caravan_sessions"].value == 0
    assert Stepper(lab, [worker]).ask("allocate", 0, "RPC0", 100) == "granted"
    lab.caravan("status", "--rpc", worker.address, env={"CARAVAN_HOME": lab.folder / "elsewhere"})
    assert poll(lambda: scrape(worker)["caravan_keys_refused_total"].value == 1)
    samples = scrape(worker)
    assert samples["caravan_sessions"].value == samples["caravan_sessions_started_total"].value == 1
    assert samples["caravan_device_allocated_bytes"].value // MIB == 100
    assert samples["caravan_device_capacity_bytes"][1:3] == ({"index": "0", "device": "CPU"}, 300 * MIB)
    os.kill(worker.sessions()[0], signal.SIGKILL)
    assert poll(lambda: scrape(worker)["caravan_sessions_crashed_total"].value == 1)
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(metrics_url(worker).replace("/metrics", "/key"), timeout=30)


def test_a_gpu_s_budget_is_shown_and_its_counts_outlast_the_session(lab, small):
    worker = lab.worker("--metrics", 0, "--vram-budget", "64M", device="Mock0", env=MOCK_GPU)
    client = Stepper(lab, [worker]).begin(small("moe"))
    client.recite(small("moe"))
    assert 0 < scrape(worker)["caravan_vram_held_bytes"].value <= 64 * MIB
    client.end()
    client.leave()
    worker.await_no_sessions()
    rates, samples = hit_rates(worker.log())[-1], scrape(worker)
    assert samples["caravan_expert_choices_total"].value == rates.choices > 0
    text = lab.caravan("status", "--rpc", worker.address).output
    assert f"0 of 64 MiB on the GPU, which had {rates.hits:.0%} of the chosen experts" in text


def test_metrics_stay_on_loopback_when_the_worker_does_not(lab):
    (host,) = make_network(lab, 1).hosts
    assert metrics_url(worker_on(lab, host, "--metrics", 9100)) == "http://127.0.0.1:9100/metrics"
    assert metrics_url(worker_on(lab, host, "--metrics", "[::]:9101")) == "http://[::]:9101/metrics"
    listening = lab.execute(["ss", "-Hltn"], prefix=host.enter).output
    assert sorted(re.findall(r"(\S+:910\d)\s", listening)) == ["*:9101", "127.0.0.1:9100"]
