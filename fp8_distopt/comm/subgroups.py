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

# Shared by all optimizers, since a communicator is slow to create and takes device memory. But those on
# different groups of the program share none, since they need not launch in one order.
_groups: JobCache[tuple[str, str, tuple[int, ...]], dist.ProcessGroup] = JobCache()


def backend_name(group: dist.ProcessGroup) -> str:
    """As `dist.get_backend`, which does not know our own groups."""
    own = (backend for (backend, _, _), each in _groups.current().items() if each is group)
    return next(own, None) or dist.get_backend(group)


def is_fake(group: dist.ProcessGroup) -> bool:
    """Whether the group's other ranks do not exist."""
    return backend_name(group) == "fake"


def subgroup(group: dist.ProcessGroup, part: Sequence[int]) -> dist.ProcessGroup:
    """Collective over `part`. Return the group of those ranks of `group`, in that order."""
    return group_like(group, Members.of(group, part), group.group_name)


def group_like(template: dist.ProcessGroup, members: Members, parent: str = "") -> dist.ProcessGroup:
    """Collective over `members`. Return their group, with the back end and the options of `template`."""
    backend, groups = backend_name(template), _groups.current()
    key = backend, parent, members.ranks
    if key not in groups:
        job_store = torch_private.default_store()
        store = job_store if is_fake(template) else meet(members)
        name = f"{members.name}/{backend}/{parent}".replace("/", "-")
        options = torch_private.copy_of_nccl_options(template)
        groups[key] = group = torch_private.unlisted_group(
            members.ranks, backend, store, name, members.timeout, options
        )
        # torch drops the store when it ends its own groups. At exit, shutting down could wait for dead peers.
        weakref.finalize(job_store, _end, group).atexit = False
    return groups[key]


def _end(group: dist.ProcessGroup) -> None:
    if torch_private.is_aborting_groups():
        group.abort()
    else:
        group.shutdown()
