"""What needs root: hosts in network namespaces, memory limits and mounts."""

import os
import re
import secrets
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tools import network
from tools.process import poll


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def make_network(lab, host_count, **delay):
    if reason := network.obstacle():
        unavailable(reason)
    return lab.cleanup.enter_context(network.network(host_count, **delay))


def worker_on(lab, host, *arguments, prefix=(), **options):
    """A worker that listens on all of a host's addresses, and is named by the one that others can reach."""
    worker = lab.worker("-H", "0.0.0.0", *arguments, prefix=[*host.enter, *prefix], **options)
    return replace(worker, address=f"{host.address}:{worker.port}")


def memory_limit(lab, mib):
    return group_limit(lab, "memory", "memory.limit_in_bytes", "memory.max", mib << 20)


def group_limit(lab, controller, legacy_file, unified_file, value):
    """The prefix that runs a command in a new control group, below this process's own."""
    groups = Path("/proc/self/cgroup").read_text()
    if legacy := re.search(rf"[:,]{controller}(?:,[^:]*)?:(.*)", groups):
        parent, limit = f"/sys/fs/cgroup/{controller}{legacy[1]}", legacy_file
    else:
        parent, limit = f"/sys/fs/cgroup{re.search(r'0::(.*)', groups)[1]}", unified_file
    group = Path(parent) / f"caravan-{secrets.token_hex(4)}"
    members = group / "cgroup.procs"

    def remove():
        poll(lambda: not members.read_text())
        group.rmdir()

    try:
        group.mkdir()
        lab.cleanup.callback(remove)
        (group / limit).write_text(str(value))
    except OSError as error:
        unavailable(f"cannot make a control group with a {controller} limit ({error})")
    return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', members]


def private_mount(folder, options):
    """The prefix that runs a command with a tmpfs of its own on the folder."""
    folder.mkdir()
    script = f'mount -t tmpfs -o {options} tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, folder]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        unavailable("mounting a file system needs root")
    return prefix
