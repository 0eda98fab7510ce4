"""Boots Debian's kernel under emulation, with no network card, and runs one command there.

The guest sees this machine's files read-only, and can write to /run. Its timings say nothing about speed.
`python -m tests.softroce.machine COMMAND..` does it by hand.
"""

import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.cache import cached
from tools.programs import BUILD_DIR, ROOT, run

PACKAGES = "qemu-system-x86 busybox-static kmod iproute2 ibverbs-providers"
MODULES = ["virtio_pci", "9pnet_virtio", "9p", "veth", "crc32_generic", "rdma_rxe"]


def obstacle():
    """Why the guest cannot be booted here, if it cannot."""
    programs = ["apt-get", "qemu-system-x86_64", "busybox", "depmod", "rdma"]
    if platform.machine() != "x86_64":
        return "Soft-RoCE needs an x86-64 Debian machine"
    if not all(map(shutil.which, programs)) or not Path("/etc/libibverbs.d/rxe.driver").exists():
        return f"Soft-RoCE needs Debian's {PACKAGES}"
    return None


def _fetch_kernel(folder):
    """Keeps the image, and the modules named in the order in which they load."""
    tree = folder.parent
    package = run(["apt-cache", "depends", "linux-image-amd64"]).stdout.split("Depends:")[1].split()[0]
    subprocess.run(["apt-get", "download", "-qq", package], cwd=tree, check=True, capture_output=True)
    run(["dpkg", "--extract", next(tree.glob("*.deb")), tree])
    (modules,) = tree.glob("**/lib/modules/*")
    base, release = modules.parents[2], modules.name
    run(["depmod", "-b", base, release])
    plan = run(["modprobe", "-d", base, "-S", release, "--show-depends", "--all", *MODULES]).stdout
    files = dict.fromkeys(Path(line.split()[1]) for line in plan.splitlines() if line.startswith("insmod"))
    (folder / "modules").mkdir(parents=True)
    for number, file in enumerate(files):
        shutil.copy(file, folder / "modules" / f"{number:02}-{file.name}")
    shutil.copy(tree / "boot" / f"vmlinuz-{release}", folder / "image")


def _write_initrd(path, kernel, command):
    root = path.with_suffix(".root")
    shutil.copytree(kernel / "modules", root / "modules")
    for name in ("bin", "host"):
        (root / name).mkdir()
    shutil.copy(shutil.which("busybox"), root / "bin")
    shutil.copy(Path(__file__).with_name("init"), root)
    variables = [
        "PATH=/usr/sbin:/usr/bin:/sbin:/bin",
        "TMPDIR=/run",
        "HOME=/run",
        f"CARAVAN_BUILD={BUILD_DIR}",
    ]
    job = shlex.join(["env", *variables, *map(str, command)])
    (root / "job").write_text(f"cd {shlex.quote(str(ROOT))}\nexec {job}\n")
    run(["sh", "-ec", 'cd "$0"; find . | busybox cpio -o -H newc >"$1"', root, path])


def execute(command, seconds, console=None):
    """The command's status; None if it had none in time. Its output goes to the file `console`."""
    kernel = cached(ROOT / ".deps" / "envs" / "softroce", _fetch_kernel)
    with tempfile.TemporaryDirectory() as scratch:
        initrd, status = Path(scratch) / "initrd", Path(scratch) / "status"
        _write_initrd(initrd, kernel, command)
        emulator = [
            *shlex.split("qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 2G -nic none -display none"),
            *["-no-reboot", "-serial", "stdio", "-serial", f"file:{status}"],
            *["-kernel", kernel / "image", "-initrd", initrd],
            # Huge pages come and go, and would hide whether memory is flat.
            *["-append", "console=ttyS0 loglevel=0 panic=-1 mitigations=off transparent_hugepage=never"],
            *["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"],
        ]
        try:
            subprocess.run(emulator, stdin=subprocess.DEVNULL, stdout=console, timeout=seconds, check=True)
        except subprocess.TimeoutExpired:
            return None
        reported = status.read_text().strip()
        return int(reported) if reported else None


if __name__ == "__main__":
    sys.exit(obstacle() or execute(sys.argv[1:], seconds=900) != 0)
