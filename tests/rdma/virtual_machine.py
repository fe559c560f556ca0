"""Runs a command in a virtual machine that has Soft-RoCE, the kernel's RDMA device in software.

The guest sees this machine's files, read-only, so the command runs as it would here. It has no
network but a switch between its own two RDMA devices.
"""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
KERNEL_FOLDER = ROOT / "build" / "rdma-kernel"
# Debian 12 has the first of these beside its older default.
KERNEL_PACKAGES = ["linux-image-6.12-amd64", "linux-image-amd64"]
MODULES = ["virtio_pci", "9pnet_virtio", "9p", "crc32_generic", "rdma_rxe", "veth", "bridge"]
PACKAGES_BY_PROGRAM = {
    "qemu-system-x86_64": "qemu-system-x86",
    "busybox": "busybox-static",
    "modprobe": "kmod",
    "rdma": "iproute2",
    "apt-get": "apt",
}
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# A guest that is still running after this long is stopped.
MOST_SECONDS = 1500

INIT = """#!/busybox sh
/busybox mkdir -p /bin /host
/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $options,ro,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm /host/dev/shared
ln -s /proc/self/fd /host/dev/fd
mount -t tmpfs tmpfs /host/dev/shm
mount -t tmpfs tmpfs /host/run
mount -t 9p -o $options shared /host/dev/shared
chroot /host /bin/bash /dev/shared/script
echo $? > /host/dev/shared/status
poweroff -f
"""
SET_UP = """set -e
export TMPDIR=/dev/shm HOME=/dev/shm PYTHONUNBUFFERED=1
ulimit -l unlimited
ip link set lo up
ip link add switch up type bridge
for end in 0 1; do
    ip link add wire$end mtu 4200 type veth peer name socket$end mtu 4200
    ip link set socket$end master switch up
    # Both ends are on this host, which must accept packets from its own addresses.
    echo 1 > /proc/sys/net/ipv4/conf/wire$end/accept_local
    echo 1 > /proc/sys/net/ipv4/conf/wire$end/arp_ignore
    echo 1 > /proc/sys/net/ipv6/conf/wire$end/disable_ipv6
    ip address add 10.215.0.$((end + 1))/24 dev wire$end
    ip link set wire$end up
    rdma link add rxe$end type rxe netdev wire$end
done
"""


def run_in_guest(command):
    """Returns the command's exit status. Its output is this process's."""
    _require_programs()
    kernel = _unpacked_kernel()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        initramfs = _make_initramfs(folder / "initramfs", kernel.name.removeprefix("vmlinuz-"))
        lines = [f"export PATH={shlex.quote(SEARCH_PATH)}", f"cd {shlex.quote(str(ROOT))}"]
        lines += [SET_UP, f"{shlex.join(command)} 2>&1 | cat", "exit ${PIPESTATUS[0]}"]
        (folder / "script").write_text("\n".join(lines))
        qemu = _qemu_command(kernel, initramfs, folder)
        subprocess.run(qemu, stdin=subprocess.DEVNULL, check=True, timeout=MOST_SECONDS)
        if not (folder / "status").exists():
            sys.exit("The virtual machine crashed.")
        return int((folder / "status").read_text())


def _qemu_command(kernel, initramfs, shared):
    # KVM is often offered inside a virtual machine and does not work there, so all is emulated.
    # Emulated vector instructions are slow, and this processor has none of the wide ones.
    machine = "-accel tcg,thread=multi -cpu Westmere"
    options = f"{machine} -smp 2 -m 6G -nic none -display none -serial stdio -no-reboot"
    share = "local,security_model=none,multidevs=remap"
    return [
        *["qemu-system-x86_64", *options.split(), "-kernel", kernel, "-initrd", initramfs],
        *["-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off"],
        *["-virtfs", f"{share},mount_tag=host,path=/,readonly=on"],
        *["-virtfs", f"{share},mount_tag=shared,path={shared}"],
    ]


def _require_programs():
    missing = [
        package
        for program, package in PACKAGES_BY_PROGRAM.items()
        if not shutil.which(program, path=SEARCH_PATH)
    ]
    if not Path("/etc/libibverbs.d/rxe.driver").exists():
        missing.append("ibverbs-providers")
    if missing:
        sys.exit(f"Without an RDMA device, this needs Debian's packages {' '.join(missing)}.")


def _output_of(*command, **options):
    environment = os.environ | {"PATH": SEARCH_PATH}
    return subprocess.check_output(command, env=environment, text=True, **options)


def _unpacked_kernel():
    """Downloads Debian's kernel into `build`, once, and does not install it."""
    if not KERNEL_FOLDER.exists():
        listed = _output_of("apt-cache", "depends", *KERNEL_PACKAGES)
        package = re.search(r"Depends: (linux-image-\S+)", listed)[1]
        KERNEL_FOLDER.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=KERNEL_FOLDER.parent) as temporary:
            _output_of("apt-get", "download", "-qq", package, cwd=temporary)
            (archive,) = Path(temporary).glob("*.deb")
            unpacked = Path(temporary, "unpacked")
            _output_of("dpkg", "-x", archive, unpacked)
            if not (unpacked / "lib").exists():
                (unpacked / "lib").symlink_to("usr/lib")
            (modules,) = unpacked.glob("lib/modules/*")
            _output_of("depmod", "-b", unpacked, modules.name)
            unpacked.rename(KERNEL_FOLDER)
    (kernel,) = KERNEL_FOLDER.glob("boot/vmlinuz-*")
    return kernel


def _make_initramfs(folder, version):
    (folder / "modules").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), folder)
    (folder / "init").write_text(INIT)
    (folder / "init").chmod(0o755)
    needed = _output_of(
        "modprobe", "-d", KERNEL_FOLDER, "-S", version, "--show-depends", "-a", *MODULES
    )
    for index, name in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", needed))):
        module = Path(name).read_bytes()
        unpacked = lzma.decompress(module) if name.endswith(".xz") else module
        (folder / "modules" / f"{index:02}.ko").write_bytes(unpacked)
    names = "".join(f"{path.relative_to(folder)}\n" for path in sorted(folder.rglob("*")))
    archive = folder.with_suffix(".cpio")
    _output_of("busybox", "cpio", "-o", "-H", "newc", "-F", archive, input=names, cwd=folder)
    return archive


if __name__ == "__main__":
    sys.exit(run_in_guest(sys.argv[1:]))
