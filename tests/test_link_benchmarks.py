"""The links that the benchmarks run on, and what they count. A busy machine cannot make a link too fast."""

import time

import pytest

from bench.comparison import Workload
from bench.links import count_traffic
from bench.setups import Caravan
from tests.support.lab import CLIENT_ENVIRONMENT
from tests.support.privileged import make_network, worker_on
from tests.support.stepper import Stepper


def seconds_to_echo(lab, network, kib):
    """To send that much to a worker and read it back."""
    here, there = network.hosts
    client = Stepper(lab, [worker_on(lab, there)], prefix=here.enter)
    assert client.ask("allocate", 0, "RPC0", 1) == "granted"
    started = time.monotonic()
    assert client.ask("echo", 0, "sixteen letters.", 64 * kib) == str(64 * kib)
    return time.monotonic() - started


def test_a_delay_applies_each_way(lab):
    assert seconds_to_echo(lab, make_network(lab, 2, delay_ms=40), 1) > 0.08


def test_a_rate_applies_each_way(lab):
    network = make_network(lab, 2)
    network.limit_rate(40)
    assert seconds_to_echo(lab, network, 1024) > 0.95 * 2 * 8 * 2**20 / 40e6


@pytest.mark.heavy
def test_the_counts_for_a_token_follow_from_the_model(dense, capsys, monkeypatch):
    for name, value in CLIENT_ENVIRONMENT.items():
        monkeypatch.setenv(name, str(value))
    count_traffic(Caravan(threads=1), Workload(dense.path, 0, 8))
    lines = capsys.readouterr().out.replace(",", "").splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "|" in line)
    table = {(row[0], int(row[1])): dict(zip(header[2:], map(float, row[2:]), strict=True)) for row in rows}
    assert len(table) == 7
    for counts in table.values():
        assert 0 < counts["waits"] <= 1
        assert counts["bytes to the client"] == pytest.approx(4 * dense.shape.vocabulary, abs=64)
    assert table["layer", 1]["messages among workers"] == 0
    # Each layer has two sums, in which each of two workers sends its part.
    assert table["tensor", 2]["messages among workers"] == 2 * 2 * dense.shape.layers
