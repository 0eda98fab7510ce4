"""Hosts on one machine: network namespaces around a router, with no way out. Needs root.

Each host's link to the router can be slowed with `tc tbf`. For delay, the router sends every packet through
`packet-delay` on its way, because not every kernel has netem.
"""

import os
import secrets
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tools.process import running
from tools.programs import BUILD_DIR, ProgramError, run

# Reserved for documentation. Each host has a /30 of it.
SUBNET = "192.0.2"

# This much passes a slowed link at once. Less would cost a timer for every packet.
BURST_BYTES = 16 * 1024


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str = ""

    @property
    def enter(self) -> list[str]:
        """The prefix that runs a command on this host."""
        return ["nsenter", f"--net=/run/netns/{self.namespace}"]

    def configure(self, *commands: str) -> None:
        run([*self.enter, "sh", "-ec", "\n".join(commands)])

    def listens_on(self, port: int) -> bool:
        return bool(run([*self.enter, "ss", "-Hltn", f"sport = :{port}"]).stdout)


@dataclass(frozen=True)
class Network:
    router: Host
    hosts: Sequence[Host]

    def limit_rate(self, megabits: int, only: Sequence[Host] = (), burst_bytes: int = BURST_BYTES) -> None:
        """Of each host's link, or only of these hosts', in each direction."""
        shape = f"root tbf rate {megabits}mbit burst {burst_bytes} latency 100ms"
        for host in only or self.hosts:
            host.configure(f"tc qdisc replace dev eth0 {shape}")
            self.router.configure(f"tc qdisc replace dev port{self.hosts.index(host)} {shape}")

    def block_calls(self, caller: Host, callee: Host) -> None:
        """Drops new connections in this direction, as a firewall does."""
        self.router.configure(
            "nft add table ip wall",
            "nft 'add chain ip wall calls { type filter hook forward priority 0; }'",
            f"nft 'add rule ip wall calls ip saddr {caller.address} ip daddr {callee.address}"
            " tcp flags & (syn | ack) == syn drop'",
        )


@contextmanager
def _namespace(address: str = "") -> Iterator[Host]:
    host = Host(f"caravan-{secrets.token_hex(4)}", address)
    run(["ip", "netns", "add", host.namespace])
    try:
        yield host
    finally:
        run(["ip", "netns", "delete", host.namespace])


def obstacle() -> str | None:
    """Why no network can be made here, if none can."""
    try:
        with _namespace() as host:
            host.configure("tc qdisc show", "nft list tables", "ip tuntap add mode tun")
    except (OSError, ProgramError) as error:
        return f"network namespaces need root, iproute2 and nftables ({error})"
    return None


def _connect(router: Host, host: Host, index: int) -> None:
    def raised(device: str, address: str) -> list[str]:
        return [f"ip address add {address}/30 dev {device}", f"ip link set {device} up"]

    port, gateway = f"port{index}", f"{SUBNET}.{4 * index + 1}"
    router.configure(
        f"ip link add {port} type veth peer name eth0 netns {host.namespace}", *raised(port, gateway)
    )
    host.configure("ip link set lo up", *raised("eth0", host.address), f"ip route add default via {gateway}")


@contextmanager
def _delayed(router: Host, ports: int, delay_ms: float, jitter_ms: float) -> Iterator[None]:
    microseconds = [str(round(1000 * ms)) for ms in (delay_ms, jitter_ms)]
    command = [*router.enter, str(BUILD_DIR / "bench" / "packet-delay"), "delay", *microseconds]
    # It ends with its input, and so with this process.
    with running(command, os.environ, stdin=subprocess.PIPE) as process:
        process.await_log("ready")
        router.configure(
            "ip link set delay up txqueuelen 10000",
            "ip route add default dev delay table 100",
            *(f"ip rule add iif port{index} table 100" for index in range(ports)),
        )
        yield


@contextmanager
def network(host_count: int, delay_ms: float = 0, jitter_ms: float = 0) -> Iterator[Network]:
    """A packet between any two hosts takes `delay_ms`, and up to `jitter_ms` more at random."""
    with ExitStack() as stack:
        router = stack.enter_context(_namespace())
        router.configure(
            "cd /proc/sys/net/ipv4",
            "echo 1 >ip_forward",
            # A delayed packet comes back on another interface than its sender's.
            "echo 0 >conf/all/rp_filter",
            "echo 0 >conf/default/rp_filter",
        )
        hosts = [stack.enter_context(_namespace(f"{SUBNET}.{4 * index + 2}")) for index in range(host_count)]
        for index, host in enumerate(hosts):
            _connect(router, host, index)
        if delay_ms or jitter_ms:
            stack.enter_context(_delayed(router, host_count, delay_ms, jitter_ms))
        yield Network(router, hosts)
