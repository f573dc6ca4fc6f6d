"""Follows the administrator's guide in a QEMU guest that has systemd and cgroup v2, and tries to pass a job's limits.

    apt-get download linux-image-6.1.0-59-amd64 && dpkg-deb -x linux-image-*.deb kernel
    python -m benchmarks.cgroups kernel

Needs an x86-64 Debian with qemu-system-x86, busybox-static, cpio and systemd. The guest has no network device. It sees
this machine's /usr, Python and the project, read-only, and keeps all else in its memory. It exits with 1 if a limit
did not hold.

Without KVM the whole service needs a core to itself for ten minutes, or Ray times out. `--without-ray` tries the same
limits on only the part of a node that enforces them, under the same unit.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
PASSED = "Every limit held."
_MODULES = (
    "virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci netfs fscache 9pnet 9pnet_virtio 9p"
)
_FROM_ETC = "ld.so.cache alternatives ssl/openssl.cnf login.defs os-release pam.d security profile default/useradd"
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\n",
    "etc/shadow": "root:*:::::::\n",
    "etc/group": "root:x:0:\n",
    "etc/hostname": "head\n",
    "etc/hosts": "127.0.0.1 localhost head\n",
    "etc/machine-id": "0123456789abcdef0123456789abcdef\n",
    "etc/systemd/system/trial.service": f"""[Unit]
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
Type=oneshot
WorkingDirectory={PROJECT}
ExecStart={sys.executable} -u -m benchmarks.cgroups_guest
StandardOutput=tty
TTYPath=/dev/ttyS0
""",
}


def shared_folders() -> list[Path]:
    wanted = {Path("/usr"), PROJECT, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}
    return sorted(folder for folder in wanted if not wanted & set(folder.parents))


def build_initramfs(kernel: Path, folder: Path) -> Path:
    """Its one script puts a root file system together in memory, and hands it to systemd."""
    tree = folder / "tree"
    for name, content in _FILES.items():
        (tree / "seed" / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / "seed" / name).write_text(content)
    subprocess.run(["cp", "-a", "--parents", *_FROM_ETC.split(), tree / "seed/etc"], cwd="/etc", check=True)
    shutil.copy(shutil.which("busybox") or sys.exit("needs busybox-static"), tree)
    modules = [shutil.copy(path, tree) for name in _MODULES.split() for path in kernel.rglob(f"{name}.ko*")]
    lines = ["#!/busybox sh", "/busybox mkdir /bin /new", "/busybox --install -s /bin", "export PATH=/bin"]
    lines += [f"insmod /{Path(module).name}" for module in modules]
    lines += ["mount -t tmpfs -o mode=755 none /new", "cp -a /seed/etc /new", "cd /new", "mkdir -m 1777 tmp"]
    lines += ["mkdir -p dev proc sys run root home opt var/lib", "ln -s usr/bin usr/sbin usr/lib usr/lib64 ."]
    for number, path in enumerate(shared_folders()):
        target = shlex.quote(f"/new{path}")
        lines += [f"mkdir -p {target}", f"mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 s{number} {target}"]
    lines += ["mount -t tmpfs -o mode=755 none usr/local/bin", "exec switch_root /new /lib/systemd/systemd"]
    (tree / "init").write_text("\n".join(lines) + "\n")
    (tree / "init").chmod(0o755)
    subprocess.run("find . | cpio --quiet -o -H newc -R 0:0 > ../initramfs", shell=True, cwd=tree, check=True)
    return folder / "initramfs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernel", type=Path, help="a folder into which a Debian kernel package was unpacked")
    parser.add_argument("--accel", default="tcg,thread=single", help="kvm is far quicker, where it works")
    parser.add_argument("--without-ray", action="store_true")
    options = parser.parse_args()
    (image,) = options.kernel.glob("boot/vmlinuz-*")
    # Debian's clean-up at boot would empty /tmp, where the project may be.
    masked = ("systemd-tmpfiles-setup", "systemd-udevd", "systemd-udev-trigger")
    boot = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check nosoftlockup systemd.show_status=0"
    boot += " systemd.unit=trial.service" + "".join(f" systemd.mask={unit}.service" for unit in masked)
    boot += " without_ray=1" * options.without_ray
    with tempfile.TemporaryDirectory() as folder:
        command = ["qemu-system-x86_64", "-accel", options.accel, "-cpu", "Nehalem", "-smp", "2", "-m", "3G"]
        command += ["-no-reboot", "-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio"]
        command += ["-append", boot]
        command += ["-kernel", str(image), "-initrd", str(build_initramfs(options.kernel, Path(folder)))]
        for number, path in enumerate(shared_folders()):
            command += ["-virtfs", f"local,path={path},mount_tag=s{number},security_model=none,readonly=on"]
        passed = False
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace") as guest:
            for line in guest.stdout or ():
                print(line.rstrip(), flush=True)
                passed |= PASSED in line
    sys.exit(not passed)


if __name__ == "__main__":
    main()
