"""Two network namespaces on this machine, joined by a link of limited rate.

They have no names and touch none of the machine's interfaces. Each lasts as long as a process that waits
on a pipe from this one, so the kernel removes them however the benchmark ends.
"""

from __future__ import annotations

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
_RIGHTS = "Run it as root, or under `unshare --user --map-root-user`; a container needs --privileged."


@dataclass(frozen=True)
class End:
    pid: int

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/ns/net"

    def enter(self) -> None:
        """For this thread, and those that it starts later."""
        with open(self.path) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), self.path)

    def run(self, tool: str, words: str) -> None:
        command = [_find("nsenter"), f"--net={self.path}", _find(tool), *words.split()]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise DistOptError(
                f"cannot limit a link: `{tool} {words}` said {result.stderr.strip()!r}. The kernel needs "
                f"veth and sch_tbf. {_RIGHTS}"
            )


@contextmanager
def limited_link(gigabits: float) -> Iterator[tuple[End, End]]:
    """That many per second, each way."""
    for tool in _PACKAGES:
        _find(tool)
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


def _new_namespace(stack: ExitStack) -> End:
    pipe = subprocess.PIPE
    command = [_find("unshare"), "--net", "cat"]
    holder = stack.enter_context(subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=pipe))
    assert holder.stdin and holder.stdout and holder.stderr
    try:
        holder.stdin.write(b"\n")
        inside = holder.stdout.read(1)  # cat echoes it once it runs in the namespace
    except BrokenPipeError:
        inside = b""
    if not inside:
        reason = holder.stderr.read().decode(errors="replace").strip()
        raise DistOptError(f"cannot make a network namespace ({reason}). {_RIGHTS}")
    return End(holder.pid)


def _find(tool: str) -> str:
    if found := shutil.which(tool) or shutil.which(tool, path="/usr/sbin:/sbin"):
        return found
    raise DistOptError(f"a limited link needs Linux and `{tool}`. Install the {_PACKAGES[tool]} package.")
