"""Two rigs on one machine: each has its own network and /run, a daemon and a real sshd. A cable joins them.

The cards are simulated, and every delay on the cable is the kernel's. Needs root, iproute2 and ssh, and
the sshd that `make tools` unpacks.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

BIN = Path(sys.executable).parent
DEBIAN = Path(sys.prefix, "tools", "debian")
ADDRESSES = {"a": "10.9.0.1", "b": "10.9.0.2"}
_CARD = '[[card]]\nbus_id = "0{}:00.0"\nmodel = "RTX 3090"\nlink = "gen4 x4"\n'
_BOOT = """mount -t tmpfs none /run && mount -t sysfs none /sys && mkdir /run/sshd
mount --bind passwd /etc/passwd && mount --bind hosts /etc/hosts
ip link set lo up && echo ready && exec cat"""
_SSHD = """HostKey {0}/key
AuthorizedKeysFile {0}/key.pub
StrictModes no
UsePAM no
PasswordAuthentication no
PidFile none
"""
_SSH = """IdentityFile {0}/key
UserKnownHostsFile /dev/null
StrictHostKeyChecking no
LogLevel ERROR
BatchMode yes
"""


class Lab:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self._stack = folder, stack
        self._pids: dict[str, int] = {}
        own = {key: value for key, value in os.environ.items() if not key.startswith("RIGD_")}
        self.env = {
            **own,
            "PATH": f"{BIN}:{own['PATH']}",
            "HOME": str(folder),
            "RIGD_SSH": f"ssh -F {folder}/ssh",
        }

    def on(self, rig: str, *words: object) -> list[str]:
        return [
            "nsenter",
            f"--target={self._pids[rig]}",
            "--mount",
            "--net",
            f"--wdns={self.folder}",
            *map(str, words),
        ]

    def run(self, rig: str, *words: object, **options: Any) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(self.on(rig, *words), env=self.env, capture_output=True, text=True, **options)

    def rigctl(self, *words: object) -> "subprocess.CompletedProcess[str]":
        """Runs rigctl on rig a."""
        return self.run("a", "rigctl", *words)

    def spawn(self, command: list[str], **options: Any) -> "subprocess.Popen[str]":
        process = self._stack.enter_context(subprocess.Popen(command, env=self.env, text=True, **options))
        self._stack.callback(process.terminate)
        return process

    def cable(self, plugged: bool) -> None:
        """Plugs the cable in or pulls it. A pulled cable loses every packet, and reports nothing."""
        for rig, other in zip(ADDRESSES, reversed(ADDRESSES.values()), strict=True):
            change = f"del {other}" if plugged else f"replace {other} lladdr 02:00:00:00:00:99"
            self.run(rig, *f"ip neighbour {change} dev wire".split(), check=True)

    def shape(self, bytes_per_s: float) -> None:
        for rig in ADDRESSES:
            bucket = f"tbf rate {bytes_per_s:.0f}bps burst 64k latency 50ms"
            self.run(rig, *f"tc qdisc replace dev wire root {bucket}".split(), check=True)

    def build(self, cards: dict[str, int]) -> None:
        files = {
            "passwd": f"root:*:0:0::{self.folder}:/bin/sh\nsshd:*:999:65534::/run/sshd:/bin/false\n",
            "hosts": "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items()),
            "sshd": _SSHD.format(self.folder),
            "ssh": _SSH.format(self.folder),
        }
        for place, (rig, count) in enumerate(cards.items()):
            files[f"{rig}.toml"] = "".join(map(_CARD.format, range(1, count + 1)))
            files[f"{rig}.conf"] = f"[power]\nlimit = {240 + 40 * place}\n[bench]\nauto = false\n"
        for name, content in files.items():
            (self.folder / name).write_text(content)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / "key"], check=True)
        for rig in cards:
            boot = ["unshare", "--mount", "--net", "sh", "-ec", _BOOT]
            holder = self.spawn(boot, cwd=self.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert holder.stdout and holder.stdout.readline() == "ready\n"
            self._pids[rig] = holder.pid
            self._stack.callback(_end_logins, holder.pid)
        self.run(
            "a", *f"ip link add wire type veth peer name wire netns {self._pids['b']}".split(), check=True
        )
        libraries = os.pathsep.join(map(str, DEBIAN.glob("**/lib/*-linux-gnu")))
        for rig, address in ADDRESSES.items():
            self.run(rig, "sh", "-ec", f"ip addr add {address}/24 dev wire; ip link set wire up", check=True)
            sshd = (DEBIAN / "usr/sbin/sshd", "-D", "-f", self.folder / "sshd")
            self.spawn(self.on(rig, "env", f"LD_LIBRARY_PATH={libraries}", *sshd))
            options = ("--sim", f"{rig}.toml", "--config", f"{rig}.conf", "--state-dir", f"state-{rig}")
            self.spawn(self.on(rig, "rigd", *options), stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while failed := [
            done.stderr for rig in cards if (done := self.rigctl("-H", rig, "status")).returncode
        ]:
            assert time.monotonic() < deadline, failed
            time.sleep(0.2)


def _end_logins(holder_pid: int) -> None:
    """Ends what is left in a rig's network. A login whose cable was pulled would wait for hours."""
    network = os.readlink(f"/proc/{holder_pid}/ns/net")
    assert network != os.readlink("/proc/self/ns/net")
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            if pid != holder_pid and os.readlink(f"/proc/{pid}/ns/net") == network:
                os.kill(pid, signal.SIGKILL)


@contextmanager
def lab(cards_a: int = 2, cards_b: int = 1) -> Iterator[Lab]:
    with ExitStack() as stack:
        built = Lab(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rigd-lab-"))), stack)
        built.build({"a": cards_a, "b": cards_b})
        yield built
