"""Discovery, on Ethernet segments that exist only among a test's own network namespaces."""

import json
from dataclasses import replace

from tests.support.privileged import make_network

# Only for processes in those namespaces.
DISCOVERY = {"CARAVAN_DISCOVERY": "on"}

# Reserved for documentation.
SUBNETS = ["198.51.100", "203.0.113"]


def add_segment(network, number=0):
    """Joins all hosts by one more interface, and returns them under their addresses on it."""
    bridge = f"switch{number}"
    network.router.configure(f"ip link add {bridge} up type bridge mcast_snooping 0")
    hosts = []
    for index, host in enumerate(network.hosts):
        port, address = f"{bridge}port{index}", f"{SUBNETS[number]}.{index + 8}"
        network.router.configure(
            f"ip link add {port} up master {bridge} type veth peer name lan{number} netns {host.namespace}"
        )
        host.configure(f"ip address add {address}/24 dev lan{number}", f"ip link set lan{number} up")
        hosts.append(replace(host, address=address))
    for host in hosts:
        host.configure(f"until ip link show lan{number} | grep -q 'state UP'; do sleep 0.02; done")
    return hosts


def make_lan(lab, host_count):
    """Hosts that hear each other's multicast. Each also has a routed interface, which carries none."""
    return add_segment(make_network(lab, host_count))


def announced_worker(lab, host, *arguments, env=None, prefix=(), **options):
    worker = lab.worker(
        "-H", "0.0.0.0", *arguments, prefix=[*host.enter, *prefix], env=DISCOVERY | (env or {}), **options
    )
    return replace(worker, address=f"{host.address}:{worker.port}")


def caravan_on(lab, host, *arguments, env=None, **options):
    return lab.caravan(*arguments, prefix=host.enter, env=DISCOVERY | (env or {}), **options)


def workers_seen_from(lab, host):
    return json.loads(caravan_on(lab, host, "status", "--json").output)["workers"]
