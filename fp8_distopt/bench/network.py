"""A rate-limited link between two network namespaces on this machine: a veth pair with a token bucket.

The namespaces are anonymous and use none of the machine's interfaces. Each is kept alive by a `cat` process
that reads a pipe from this process, so the kernel removes them even if the benchmark is killed.
"""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fp8_distopt.errors import DistOptError

INTERFACE = "bench0"
_CLONE_NEWNET = 0x40000000
_PACKAGES = {"ip": "iproute2", "tc": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}
_PRIVILEGES_FIX = "Run it as root or under `unshare --user --map-root-user`. Containers need --privileged."


@dataclass(frozen=True)
class NetNamespace:
    pid: int

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/ns/net"

    def enter(self) -> None:
        """Move this thread, and the threads that it starts later, into the namespace."""
        with open(self.path) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), self.path)

    def bytes_sent(self) -> int:
        """Return what this end has sent over the link, with the packets' headers, by Linux's count."""
        with open(f"/proc/{self.pid}/net/dev") as table:
            return next(int(line.partition(":")[2].split()[8]) for line in table if f"{INTERFACE}:" in line)

    def run(self, tool: str, arguments: str) -> None:
        command = [_which("nsenter"), f"--net={self.path}", _which(tool), *arguments.split()]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise DistOptError(
                f"cannot set up the link: `{tool} {arguments}` failed with {result.stderr.strip()!r}. "
                f"The kernel needs veth and sch_tbf. {_PRIVILEGES_FIX}"
            )


@contextmanager
def limited_link(gigabits: float) -> Iterator[tuple[NetNamespace, NetNamespace]]:
    """Yield the two ends of a link that carries `gigabits` per second in each direction."""
    for tool in _PACKAGES:
        _which(tool)
    with ExitStack() as stack:
        ends = _new_namespace(stack), _new_namespace(stack)
        ends[0].run("ip", f"link add {INTERFACE} type veth peer name {INTERFACE} netns {ends[1].pid}")
        for host, end in enumerate(ends, 1):
            end.run("ip", f"address add 192.0.2.{host}/30 dev {INTERFACE}")  # reserved for documentation
            end.run("ip", f"link set {INTERFACE} up")
            end.run("ip", "link set lo up")
            bucket = f"rate {round(gigabits * 1e9)}bit burst 256kb latency 50ms"
            end.run("tc", f"qdisc add dev {INTERFACE} root tbf {bucket}")
        yield ends


def _new_namespace(stack: ExitStack) -> NetNamespace:
    pipe = subprocess.PIPE
    command = [_which("unshare"), "--net", "cat"]
    holder = stack.enter_context(subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=pipe))
    assert holder.stdin and holder.stdout and holder.stderr
    try:
        holder.stdin.write(b"\n")
        inside = holder.stdout.read(1)  # cat echoes it once it runs in the namespace
    except BrokenPipeError:
        inside = b""
    if not inside:
        reason = holder.stderr.read().decode(errors="replace").strip()
        raise DistOptError(f"cannot create a network namespace ({reason}). {_PRIVILEGES_FIX}")
    return NetNamespace(holder.pid)


def _which(tool: str) -> str:
    if found := shutil.which(tool) or shutil.which(tool, path="/usr/sbin:/sbin"):
        return found
    raise DistOptError(f"a limited link needs Linux and `{tool}`. Install the {_PACKAGES[tool]} package.")
