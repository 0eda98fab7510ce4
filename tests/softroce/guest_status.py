"""`caravan status` and `caravan doctor` try RDMA as a run would, and say what stops it."""

import json

from tests.softroce.fabric import A, B, dropping_everything
from tests.support.lab import address_list


def test_links_are_shown_as_rdma_until_its_packets_are_lost(lab):
    near, far = A.worker(lab), B.worker(lab)
    result = lab.caravan("status", "--json", "--rpc", address_list([near, far]), **A.options())
    links = json.loads(result.output)["links"]
    assert ([link.get("transport") for link in links], result.log) == (["shared memory", "rdma", "rdma"], "")
    with dropping_everything():
        result = lab.caravan("doctor", "--rpc", far.address, **A.options())
    link = result.output.splitlines()[-1]
    assert link.startswith(f"note     this machine to {far.address}: tcp")
    assert "test frames did not get through; check the MTU" in link
