"""Fixtures for the end-to-end tests, which run real workers and real llama.cpp programs."""

import os
import signal
import zlib
from collections import defaultdict
from dataclasses import replace
from functools import cache

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.lab import Lab  # noqa: E402
from tests.support.models import Model  # noqa: E402
from tools.small_model import DENSE, DRAFT, MOE, ODD, small_model  # noqa: E402

SHAPES = {"dense": DENSE, "moe": MOE, "odd": ODD, "draft": DRAFT, "deep": replace(DENSE, layers=12)}


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, which the programs under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run one case of each parametrised test")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--one-case"):
        return
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    # The choice differs between tests, so that every transport and split comes up.
    kept = [its.pop(zlib.crc32(name.encode()) % len(its)) for name, its in cases.items()]
    config.hook.pytest_deselected(items=[item for its in cases.values() for item in its])
    items[:] = kept


@pytest.fixture
def lab(tmp_path):
    """Ends the test's processes, and fails the test if any of them logged a crash or a sanitizer's report."""
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Gives the small model of a shape in SHAPES, in any of llama-quantize's types."""
    folder = tmp_path_factory.getbasetemp()
    # Parallel runs share their models.
    folder = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "models"

    @cache
    def model(name, file_type="q8_0"):
        return Model(small_model(folder / f"{name}-{file_type}.gguf", SHAPES[name], file_type), SHAPES[name])

    return model


@pytest.fixture
def dense(small):
    return small("dense")


@pytest.fixture(params=["shm", "tcp"])
def transport(request, lab):
    """Runs the test once on each kind of link, which every process of the lab insists on."""
    lab.env["CARAVAN_TRANSPORT"] = request.param
    return request.param
