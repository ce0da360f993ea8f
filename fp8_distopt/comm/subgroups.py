"""Process groups of our own, which only their members create and which the program's groups never notice.

`dist.new_group` cannot be used. It names a group after a count of earlier ones, which must be equal on all
ranks of the job, and after `init_process_group(device_id=...)` it splits the communicator of all ranks.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch.distributed as dist

from fp8_distopt.comm.store import JobCache, Members, meet
from fp8_distopt.runtime import torch_private

# Shared by all optimizers, since a communicator is slow to create and takes device memory.
_groups: JobCache[tuple[str, tuple[int, ...]], dist.ProcessGroup] = JobCache()


def backend_name(group: dist.ProcessGroup) -> str:
    """As `dist.get_backend`, which does not know our own groups."""
    own = (backend for (backend, _), each in _groups.current().items() if each is group)
    return next(own, None) or dist.get_backend(group)


def is_fake(group: dist.ProcessGroup) -> bool:
    """Whether the group's other ranks do not exist."""
    return backend_name(group) == "fake"


def subgroup(group: dist.ProcessGroup, part: Sequence[int]) -> dist.ProcessGroup:
    """Collective over `part`. Return the group of those ranks of `group`, in that order."""
    return group_like(group, Members.of(group, part))


def group_like(template: dist.ProcessGroup, members: Members) -> dist.ProcessGroup:
    """Collective over `members`. Return their group, with the back end of `template`."""
    backend, groups = backend_name(template), _groups.current()
    if (backend, members.ranks) not in groups:
        job_store = torch_private.default_store()
        store = job_store if is_fake(template) else meet(members)
        name = f"{members.name}/{backend}".replace("/", "-")
        group = torch_private.unlisted_group(members.ranks, backend, store, name, members.timeout)
        groups[backend, members.ranks] = group
        # torch drops the store when it ends its own groups. At exit, shutting down could wait for dead peers.
        weakref.finalize(job_store, _end, group).atexit = False
    return groups[backend, members.ranks]


def _end(group: dist.ProcessGroup) -> None:
    if torch_private.is_aborting_groups():
        group.abort()
    else:
        group.shutdown()
