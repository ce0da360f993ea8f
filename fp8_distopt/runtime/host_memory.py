"""How much of the host's memory a rank can take for a while."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from fp8_distopt.runtime import launcher

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_WHERE_UNKNOWN = 2**28
# By the controllers that /proc/self/cgroup names: none in version 2.
_LIMIT_AND_USAGE = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def spare_bytes() -> int:
    """Return this rank's share of half the memory that the host, and the job's cgroups, have left."""
    try:
        (kib,) = re.findall(r"MemAvailable: *(\d+)", (_PROC / "meminfo").read_text())
    except (OSError, ValueError):
        return _WHERE_UNKNOWN
    return max(min([int(kib) * 1024, *_room_in_cgroups()]), 0) // 2 // _ranks_on_host()


def _ranks_on_host() -> int:
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return (launcher.place_on_node(ranks) or (min(ranks, os.cpu_count() or 1),))[0]


def _room_in_cgroups() -> Iterator[int]:
    """Slurm sets the limit on a parent of the process's cgroup."""
    with suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents) if controllers in _LIMIT_AND_USAGE else ():
                with suppress(OSError, ValueError):  # no limit reads as "max"
                    files = (_CGROUPS / controllers / group / file for file in _LIMIT_AND_USAGE[controllers])
                    limit, usage = (int(file.read_text()) for file in files)
                    yield limit - usage
