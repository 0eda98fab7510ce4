import os
from pathlib import Path

import pytest

from tests.softroce import fabric
from tests.support.models import Model
from tools.process import poll
from tools.small_model import DENSE


@pytest.fixture(scope="session")
def unused_fabric():
    assert "DENSE_MODEL" in os.environ, "these tests rewire their machine; run them through test_rdma.py"
    fabric.build()
    return fabric.resources()


@pytest.fixture(autouse=True)
def nothing_left_behind(unused_fabric):
    yield
    assert poll(lambda: fabric.resources() == unused_fabric, 10), fabric.resources()


@pytest.fixture(scope="session")
def dense():
    """Made outside, where that is quick."""
    return Model(Path(os.environ["DENSE_MODEL"]), DENSE)
