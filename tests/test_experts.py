"""`--vram-budget`: the most used experts on llvmpipe or on the mock GPU, and the rest on the CPU."""

import re
import time
from dataclasses import replace

import pytest

from tests.support.faults import frozen
from tests.support.lab import TCP
from tests.support.length import IDLE_SECONDS
from tests.support.models import Model, layer_devices
from tests.support.stepper import Stepper
from tests.test_devices import MOCK_GPU
from tests.test_resources import busy_seconds
from tools.hit_rates import hit_rates
from tools.process import poll
from tools.programs import llvmpipe_environment
from tools.small_model import MOE, PROMPT, small_model

MIB = 1 << 20
# In Q8_0, its experts take 12.75 MiB and the other weights 1.8.
MANY = replace(MOE, ffn_width=128, experts=32, experts_used=4)
MOCK = {"device": "Mock0", "env": MOCK_GPU | {"MOCK_GPU_TRACE": 1}}
OVERFLOW = "--vram-budget has no room on Mock0 for "


@pytest.fixture(scope="session")
def many(tmp_path_factory):
    return Model(small_model(tmp_path_factory.mktemp("models") / "many.gguf", MANY), MANY)


def holdings(worker):
    """After each allocation or release, the bytes that all sessions hold on the mock GPU together."""
    held = {}
    totals = []
    for session, size in re.findall(r"Mock0 (\d+): holds (\d+)", worker.log()):
        held[session] = int(size)
        totals.append(sum(held.values()))
    return totals


def held_by(worker, session):
    return int([0, *re.findall(rf"Mock0 {session}: holds (\d+)", worker.log())][-1])


def last_rates(worker):
    worker.await_no_sessions()
    return hit_rates(worker.log())[-1]


def test_a_model_larger_than_the_budget_runs_within_it(lab, many):
    worker = lab.worker("--vram-budget", "10M", **MOCK)
    result = many.recite(lab, [worker], "-v", "-ub", 32)
    assert set(layer_devices(result.log)) == {"RPC0"}
    assert many.path.stat().st_size > 14 * MIB
    assert 8 * MIB < max(holdings(worker)) <= 10 * MIB
    rates = last_rates(worker)
    assert 0.2 < rates.room < rates.hits < 0.95
    assert OVERFLOW not in worker.log()
    # llama.cpp's warm-up is not counted. Of the prompt, the last layer sees only the last token.
    tokens = 1 + len(PROMPT) + len(many.recital) - 1
    assert rates.choices == MANY.experts_used * (MANY.layers * tokens - len(PROMPT))


@pytest.mark.heavy
def test_on_llvmpipe_the_budget_covers_what_ggml_allocates_for_itself(lab, many):
    log_memory = {"GGML_VK_MEMORY_LOGGER": 1}
    worker = lab.worker("--vram-budget", "10M", device="Vulkan0", env=llvmpipe_environment() | log_memory)
    many.recite(lab, [worker], "-ub", 32)
    assert 0 < last_rates(worker).hits < 1
    units = {"B": 1, "KiB": 1 << 10, "MiB": MIB}
    totals = re.findall(r"Total device: ([\d.]+) (\w+)", worker.log())
    assert 8 * MIB < max(float(number) * units[unit] for number, unit in totals) <= 10 * MIB


def test_a_layer_costs_one_wait_and_its_hits_are_queued_before_its_misses_are_computed(lab, many):
    worker = lab.worker("--vram-budget", "14M", "--freeze-experts", 1, **MOCK)
    client = Stepper(lab, [worker]).begin(many)
    client.recite(many)
    client.restart()
    start = len(worker.log())
    client.recite(many)
    events = " ".join(re.findall(r"Mock0 \d+: (queue-\w+|wait)", worker.log()[start:])) + " "
    layer = "queue-graph queue-read queue-read wait queue-write (queue-graph )?(queue-write )?"
    assert re.fullmatch(f"(({layer}){{{MANY.layers}}}queue-graph wait ){{{len(many.recital)}}}", events)
    assert "wait queue-write queue-graph queue-write" in events


def test_a_model_that_fits_runs_as_one_graph(lab, many):
    worker = lab.worker("--vram-budget", "1G", **MOCK)
    client = Stepper(lab, [worker]).begin(many)
    start = len(worker.log())
    client.recite(many)
    assert worker.log()[start:].count("queue-") == len(many.recital)
    client.leave()
    assert last_rates(worker).room == 1


def test_the_experts_on_the_gpu_follow_a_change_of_use(lab, many):
    def hits_after_a_change(*options):
        worker = lab.worker("--vram-budget", "12M", *options, **MOCK)
        client = Stepper(lab, [worker])
        client.ask("load", 0, many.path, "layer")
        for letter, batches in ("a", 2), ("z", 2), ("z", 1):
            client.ask("open_context", 0, 256, 1)
            for _ in range(batches):
                client.ask("prompt", 0, letter * 100)
            client.generate(0)
            client.ask("close_context", 0)
        client.leave()
        return last_rates(worker).hits

    assert hits_after_a_change() > 0.95 > 0.7 > hits_after_a_change("--freeze-experts", 202)


def test_sessions_share_the_budget_and_the_survivor_takes_it_back(lab, many):
    worker = lab.worker("--vram-budget", "24M", **MOCK)
    first = Stepper(lab, [worker]).begin(many)
    first.recite(many)
    alone = holdings(worker)[-1]
    assert alone > 17 * MIB
    (elder,) = worker.sessions()
    second = Stepper(lab, [worker]).begin(many)
    (newcomer,) = set(worker.sessions()) - {elder}

    def has_experts():
        """The first session may take 0.1 s to make room, which is longer than a recital."""
        second.restart()
        return held_by(worker, newcomer) > alone - 12 * MIB

    assert poll(has_experts, 10)
    second.recite(many)
    first.restart()
    first.recite(many)
    second.end()
    assert poll(lambda: hit_rates(worker.log()), 10)
    assert 0.1 < hit_rates(worker.log())[0].room < 0.6

    def regrown():
        first.restart()
        return worker.log().count(f"holds {alone}\n") > 1

    assert poll(regrown, 10)
    first.recite(many)
    assert max(holdings(worker)) <= 24 * MIB
    assert OVERFLOW not in worker.log()


def test_room_that_became_another_s_experts_is_claimed_by_a_session_that_had_none(lab, many):
    worker = lab.worker("--vram-budget", "16M", **MOCK)
    first = Stepper(lab, [worker]).begin(many, cells=1024)
    (elder,) = worker.sessions()
    second = Stepper(lab, [worker]).begin(many)
    (newcomer,) = set(worker.sessions()) - {elder}
    assert held_by(worker, newcomer) == 0
    with frozen(newcomer):
        first.ask("close_context", 0)
        first.ask("open_context", 0, 256, 1)
        first.restart()
        first.recite(many)
    assert poll(lambda: second.restart() or held_by(worker, newcomer), 10)
    second.recite(many)
    assert max(holdings(worker)) <= 16 * MIB


@pytest.mark.heavy
def test_a_frozen_session_that_holds_the_budget_does_not_stop_another(lab, many):
    worker = lab.worker("--vram-budget", "12M", **MOCK)
    first = Stepper(lab, [worker]).begin(many)
    first.recite(many)
    (session,) = worker.sessions()
    with frozen(session):
        second = Stepper(lab, [worker]).begin(many)
        second.recite(many)
    assert OVERFLOW in worker.log()
    for client in first, second:
        client.restart()
        client.recite(many)
    assert max(holdings(worker)) <= 12 * MIB


def test_tensor_split_runs_on_two_gpus_with_budgets(lab, many):
    workers = lab.workers(2, "--vram-budget", "8M", **MOCK)
    many.recite(lab, workers, "-sm", "tensor", "-ub", 32)
    rates = [last_rates(worker) for worker in workers]
    assert all(0 < rate.room < 1 and 0 < rate.hits < 1 for rate in rates)
    assert all(max(holdings(worker)) <= 8 * MIB for worker in workers)


@pytest.mark.parametrize(
    ("name", "budget_mib", "options", "left_over"),
    [
        ("dense", 64, [], None),
        ("dense", 3, ["-ub", 16], "some weights that are not experts"),
        ("moe", 8, ["-ub", 16, "-c", 4096], "part of the KV cache"),
        ("moe", 1, [], "the compute buffer"),
    ],
)
def test_what_finds_no_room_runs_on_the_cpu_with_one_warning(
    lab, small, name, budget_mib, options, left_over
):
    worker = lab.worker("--vram-budget", f"{budget_mib}M", **MOCK)
    small(name).recite(lab, [worker], *options)
    assert re.findall(f"{OVERFLOW}(.*?) of \\S+, so", worker.log()) == ([left_over] if left_over else [])
    assert max(holdings(worker), default=0) <= budget_mib * MIB


def test_a_gpu_that_is_fuller_than_it_says_holds_fewer_experts(lab, many):
    worker = lab.worker("--vram-budget", "1G", device="Mock0", env=MOCK["env"] | {"MOCK_GPU_FULL_MIB": 9})
    many.recite(lab, [worker], "-ub", 32)
    assert 0 < last_rates(worker).room < 0.6


@pytest.mark.undisturbed
def test_an_idle_session_watches_the_budget_on_under_one_percent_of_a_core(lab, many):
    worker = lab.worker("--vram-budget", "12M", **MOCK)
    Stepper(lab, [worker]).begin(many).generate(2)
    pids = [worker.process.pid, *worker.sessions()]
    before = busy_seconds(pids)
    time.sleep(IDLE_SECONDS)
    assert busy_seconds(pids) - before < 0.01 * IDLE_SECONDS


def test_the_store_keeps_weights_from_both_tiers(lab, many):
    worker = lab.worker("--vram-budget", "10M", device="Mock0", env=MOCK_GPU | TCP)
    many.recite(lab, [worker], "-ub", 32, env=TCP)
    worker.await_no_sessions()
    again = many.recite(lab, [worker], "-ub", 32, env=TCP)
    assert again.traffic.messages("OFFER")
    assert not again.traffic.messages("KEEP")


@pytest.mark.parametrize("text", ["8M", "8m", "8MB", " 8 MiB\r", "0.0078125G", "8192K"])
def test_a_size_is_read_as_people_type_it(lab, text):
    assert "with a budget of 8 MiB" in lab.worker("--vram-budget", text, **MOCK).log()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        *(
            (
                ["--vram-budget", text],
                f"--vram-budget must be a size with its unit, as in 8G or 512M, not '{text}'",
            )
            for text in ["8", "", "G", "-1G", "1e3M", "0x8G", "8X", "8Gigs", "1,5G"]
        ),
        (["--vram-budget", "0G"], "--vram-budget must be from 1M to 1024T, not '0G'"),
        (["--vram-budget", "5G"], "--vram-budget is 5120 MiB, but Mock0 has only 4096 MiB"),
        (["--vram-budget", "1G", "-d", "CPU"], "--vram-budget is for GPUs, and this worker offers none"),
        (["--vram-budget", "1G", "--cpu-engine", "ggml"], "--vram-budget needs --cpu-engine caravan"),
        (["--freeze-experts", "9"], "--freeze-experts needs --vram-budget"),
    ],
)
def test_a_budget_that_makes_no_sense_is_refused(lab, options, problem):
    assert lab.caravan("worker", "-p", 0, "-d", "Mock0", *options, env=MOCK_GPU).refusal() == problem
