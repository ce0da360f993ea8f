"""Communication between ranks: the transports for tensors, and the control group for decisions."""

from __future__ import annotations

import os
import warnings

import torch
import torch.distributed as dist

from fp8_distopt.comm.control import ControlGroup, GlooControlGroup, open_control_group
from fp8_distopt.comm.control_plane import ControlPlane
from fp8_distopt.comm.gloo import open_private_gloo
from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.comm.staged import StagedTransport
from fp8_distopt.comm.transport import LocalTransport, Transport
from fp8_distopt.comm.xla import XlaTransport, open_gloo_between_threads
from fp8_distopt.errors import ConfigError
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.xla import Replica, register_fallbacks, replica_of


def connect(group: dist.ProcessGroup | None, device: torch.device, transport: str | Transport) -> Mesh:
    """Collective. Open the control group, and choose a transport for `device`.

    "native" forces the process group's own collectives, even on gloo or on one rank. "staged" forces copying
    through the host, even from a device that has collectives.
    """
    if not isinstance(transport, Transport) and transport not in ("auto", "native", "staged"):
        raise ConfigError(
            f"Unknown transport={transport!r}. Use 'auto', 'native', 'staged' or a Transport object."
        )
    replica = replica_of(device) if devices.is_xla(device) else Replica(0, 1, 1)
    if replica.replicas > replica.processes:
        register_fallbacks(device)
    group = _resolve_group(group, replica)
    control: ControlGroup
    if group is None and replica.replicas > 1:
        control = GlooControlGroup(ControlPlane(open_gloo_between_threads(replica)), dist.default_pg_timeout)
    else:
        control = open_control_group(group)
    if isinstance(control, GlooControlGroup) and group is not None:
        control.watch(group, devices.is_host(device))

    def sends() -> SendTransport:
        return SendTransport(
            open_gloo_between_threads(replica) if group is None else open_private_gloo(group)
        )

    if isinstance(transport, Transport):
        return Mesh(transport, control, None)
    chosen: Transport
    has_peers = control.size > 1
    if has_peers and replica.replicas > 1 and transport != "staged":
        chosen = XlaTransport.from_control_group(control, replica)
    elif has_peers and (transport == "staged" or devices.stages_collectives(device)):
        chosen = StagedTransport(sends())
    elif has_peers and transport == "auto" and devices.is_host(device):
        chosen = sends()
    elif transport != "native" and (group is None or group.size() == 1):
        chosen = LocalTransport()
    elif group is None:
        raise ConfigError("transport='native' needs a process group. Call init_process_group() first.")
    else:
        chosen = NativeTransport(group)
    return Mesh(chosen, control, group)


def _resolve_group(group: dist.ProcessGroup | None, replica: Replica) -> dist.ProcessGroup | None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ConfigError(
            f"process_group={group!r} is not a process group that this rank belongs to. "
            "Build the optimizer only on the group's members."
        )
    if group is None and replica.replicas > 1 and replica.processes == 1:
        return None  # the replicas are threads, and a default group would count only their process
    if group is None and dist.is_initialized():
        return dist.group.WORLD
    if group is None and replica.replicas == 1 and os.environ.get("WORLD_SIZE", "1") != "1":
        warnings.warn(
            "WORLD_SIZE is set but there is no process group, so this rank trains alone. "
            "Call torch.distributed.init_process_group() before building the optimizer.",
            stacklevel=5,
        )
    return group
