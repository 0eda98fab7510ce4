"""Inside the guest: machines A and B, joined by an office network and by one cable that carries RDMA.

Soft-RoCE's devices live in the first network namespace, so they have a link of their own there, with the
cable's addresses. Each machine is held to its own device by GGML_RDMA_DEV.
"""

import json
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tools.network import Host
from tools.process import poll
from tools.programs import BUILD_DIR, run

APPLE_RULES = {"CARAVAN_VERBS_LIBRARY": BUILD_DIR / "tests" / "libapple-rules.so"}


@dataclass(frozen=True)
class Machine:
    index: int
    host: Host
    office: str
    cable: str

    def options(self, env=None, *, apple=False, prefix=()):
        """For the lab's methods."""
        device = {"GGML_RDMA_DEV": f"{'rdma_en' if apple else 'rxe'}{self.index}"}
        return {
            "env": device | (APPLE_RULES if apple else {}) | (env or {}),
            "prefix": [*self.host.enter, *prefix],
        }

    def worker(self, lab, *arguments, at=None, **options):
        """It listens only on the address by which it is named: by default, the office's."""
        worker = lab.worker("-H", at or self.office, "--no-cache", *arguments, **self.options(**options))
        return replace(worker, address=f"{at or self.office}:{worker.port}")


A, B = (Machine(i, Host(name), f"192.0.2.{i + 1}", f"198.51.100.{i + 1}") for i, name in enumerate("ab"))


def _deliver(delivering):
    for machine in (A, B):
        Path(f"/proc/sys/net/ipv4/conf/port{machine.index}/accept_local").write_text(str(int(delivering)))


def build():
    commands = ["ip link set lo up", "ip netns add a", "ip netns add b"]
    commands.append(
        "ip link add port0 address 02:00:00:00:00:10 type veth peer port1 address 02:00:00:00:00:11"
    )
    commands += [f"ip link add {name} netns a type veth peer {name} netns b" for name in ("office", "cable")]
    for own, other in ((A, B), (B, A)):
        port, inside = f"port{own.index}", f"ip -n {own.host.namespace}"
        commands += [
            f"ip address add {own.cable}/24 dev {port}",
            f"ip link set {port} mtu 4200 up",
            f"ip neighbour add {other.cable} lladdr 02:00:00:00:00:1{other.index} dev {port}",
            f"rdma link add rxe{own.index} type rxe netdev {port}",
            f"{inside} address add {own.office}/24 dev office",
            f"{inside} address add {own.cable}/24 dev cable",
            *(f"{inside} link set {name} up" for name in ("lo", "office", "cable")),
        ]
    run(["sh", "-ec", "\n".join(commands)])
    _deliver(True)
    assert poll(lambda: run(["rdma", "link"]).stdout.count("state ACTIVE") == 2)


@contextmanager
def dropping_everything():
    """RDMA's packets vanish on arrival, while TCP goes on."""
    _deliver(False)
    try:
        yield
    finally:
        _deliver(True)


def resources():
    """The kernel's counts of queue pairs, regions and the rest, for each device."""
    return json.loads(run(["rdma", "--json", "resource"]).stdout)
