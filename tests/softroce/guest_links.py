"""The link suite on each kind of queue pair, and the layer that holds the UC runs to Apple's rules."""

import pytest

from tests.softroce.fabric import APPLE_RULES
from tools.programs import BUILD_DIR

TRUSTED = {"CARAVAN_TRUSTED_FABRIC": 1}
RUNS = {
    "rc": ({}, "RoCE v2 on rxe0 port 1, GID 1, encrypted"),
    "rc-trusted": (TRUSTED, "not encrypted, with one-sided READs"),
    "uc": (APPLE_RULES, "Thunderbolt on rdma_en0 port 1, GID 1, encrypted"),
    "uc-trusted-no-events": (APPLE_RULES | TRUSTED | {"APPLE_RULES_NO_EVENTS": 1}, "GID 1, not encrypted\n"),
}
OFFENCES = {
    "reliable": "there are only UC queue pairs",
    "write": "there is only SEND",
    "early": "receives are posted after RTS",
    "deep": "a queue holds no more frames than were granted",
    "mismatch": "a send and its receive span the same number of frames",
    "error": "a queue pair is never moved to the error state",
    "order": "the queue pair goes before its regions",
}


@pytest.mark.parametrize("name", RUNS)
def test_link_suite(lab, name):
    env, line = RUNS[name]
    result = lab.execute([BUILD_DIR / "tests" / "test_link", "rdma"], env=env)
    assert result.status == 0, result.log
    assert line in result.log
    assert ("windows checked" in result.output) == (name == "rc-trusted")


def test_the_checking_layer_catches_each_offence(lab):
    def commit(offence):
        result = lab.execute([BUILD_DIR / "tests" / "rule-breaker", offence], env=APPLE_RULES)
        return result.status, result.log

    assert commit("none") == (0, "")
    for offence, rule in OFFENCES.items():
        assert commit(offence) == (86, f"against Apple's rules: {rule}\n")
