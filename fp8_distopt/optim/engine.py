"""Builds the optimizer's parts around its parameters, and takes them apart again."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt import comm, devices, layout, ownership
from fp8_distopt.comm.transport import LocalTransport, Transport
from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.fp8.matmul import Destination
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.kernels import select_kernels
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.optim import catalog
from fp8_distopt.optim.capture import Captures
from fp8_distopt.optim.grad_hooks import GradHooks
from fp8_distopt.optim.grad_sync import GradSync
from fp8_distopt.optim.holdings import Holdings, Sharing
from fp8_distopt.optim.hyper import HyperTable
from fp8_distopt.optim.model_hooks import ModelHooks
from fp8_distopt.optim.param_sync import ParamSync
from fp8_distopt.optim.update import Update
from fp8_distopt.optim.weights import broadcast_in_place
from fp8_distopt.precision import resolve_precision
from fp8_distopt.tensors import is_ordinary


@dataclass(frozen=True)
class Options:
    bucket_cap_mb: float | None
    shard_grads: bool
    shard_size: int | None
    overlap_grad_sync: bool
    overlap_param_sync: bool
    kernels: str
    transport: str | Transport

    def __post_init__(self) -> None:
        if self.shard_size is not None and (type(self.shard_size) is not int or self.shard_size < 1):
            raise ConfigError(
                f"shard_size={self.shard_size!r} is impossible. Pass a count of ranks, or None."
            )
        if not isinstance(self.shard_grads, bool):
            raise ConfigError(f"shard_grads={self.shard_grads!r} is impossible. Pass True or False.")
        if self.shard_grads and not self.overlap_grad_sync:
            raise ConfigError(
                "shard_grads=True needs overlap_grad_sync=True: without it, every bucket is held whole until "
                "backward ends. Change one of the two."
            )


@dataclass
class _Link:
    kernels: Kernels
    wait: Callable[[], None]
    gradient_target: Callable[[], Destination | None]


class Engine:
    """Never refers to the optimizer object, so that dropping that object releases the parameters."""

    @torch.no_grad()
    def __init__(
        self,
        groups: Sequence[dict[str, Any]],
        model: nn.Module | None,
        process_group: dist.ProcessGroup | None,
        options: Options,
    ) -> None:
        self.entries = entries = catalog.list_entries(groups, model)
        self.device = entries[0].param.device
        self.mesh = mesh = comm.connect(process_group, self.device, options.transport)
        self._released_because: str | None = None
        shard_size = options.shard_size or mesh.world.size
        floor_mb = devices.smallest_default_bucket_mb(self.device, shard_size)
        cap_mb = options.bucket_cap_mb or layout.default_bucket_cap_mb(shard_size, floor_mb)
        order, bystanders = catalog.arrival_order(entries, model), self._bystanders(model)
        settings = [
            f"shard_size={shard_size}",
            f"bucket_cap_mb={cap_mb}",
            f"shard_grads={options.shard_grads}",
        ]
        settings += [f"{resolve_precision(g['precision'])} in group {n}" for n, g in enumerate(groups)]
        try:
            self._check(model, order, bystanders, settings)
            self.kernels = select_kernels(options.kernels, self.device)
            mesh.split(shard_size)
        except Exception:
            mesh.close()
            raise

        params = [entry.param for entry in entries]
        ownership.release_owners(params, "a newer optimizer took over its parameters")
        scatters = not isinstance(mesh.shards, LocalTransport)
        sharing = Sharing(
            mesh.shards.rank, shard_size, mesh.replicas.size, scatters, options.shard_grads and scatters
        )
        self.held = held = Holdings(entries, order, sharing, cap_mb, lambda w: w.pack(mesh.world, mesh.host))
        self.buckets = held.buckets
        for tensor in bystanders.values() if mesh.world.size > 1 else ():
            broadcast_in_place(tensor, mesh.world)

        self.captures = Captures(self.device)
        self.update = Update(held, mesh, self.kernels, self.captures)
        self.hyper = HyperTable(len(groups), self.update.grad_norm.dtype, self.device, self.captures)
        self.params = ParamSync(held.buckets, mesh.shards, self.kernels, self.captures)
        self.grads = GradSync(held, mesh, self.kernels, self.captures, options.overlap_grad_sync)
        self._attach(model, overlap=options.overlap_param_sync and scatters)
        ownership.claim(params, self)
        self._maybe_strays = (
            list(model.named_parameters()) if model is not None and mesh.world.size > 1 else []
        )

    def require_alive(self) -> None:
        if self._released_because is not None:
            raise UsageError(
                f"This optimizer can no longer be used: {self._released_because}. Use a new one."
            )

    def wait_for_params(self) -> None:
        if self._released_because is None:
            self.params.wait_for_all()

    def catch_up(self) -> None:
        """Ends the gathers, and follows what the program has done to the parameters."""
        self.params.wait_for_all()
        self._warn_of_strays()
        for bucket in self.buckets:
            bucket.weights.reclaim_moved()
        for weights in self.held.frozen:
            for entry, _ in weights.members:
                if entry.param.requires_grad:
                    raise UsageError(
                        f"'{entry.name}' was frozen when the optimizer was built, so it has no state. "
                        "Build a new optimizer, or build it before freezing what will be unfrozen."
                    )

    def release(self, reason: str) -> None:
        if self._released_because is not None:
            return
        self._released_because = reason
        # Peers may still need this rank's shard. If they have died, that is not the error to report.
        with contextlib.suppress(RuntimeError):
            self.params.wait_for_all()
        self.hooks.remove()
        self._model_hooks.remove()
        for entry in self.entries:
            if isinstance(entry.param, Fp8Weight):
                entry.param.fp8.link = None
                entry.param.fp8.forget_delayed_scales()
        ownership.disclaim((entry.param for entry in self.entries), self)
        self.mesh.close()
        self.held.pool.close()
        self.held.wires.close()
        del self.buckets, self.held, self.update, self.params, self.grads, self.hooks, self.mesh

    def _warn_of_strays(self) -> None:
        """At the first step, by when any other optimizer has been built."""
        named, self._maybe_strays = self._maybe_strays, []
        strays = [name for name, param in named if param.requires_grad and ownership.owner_of(param) is None]
        if strays:
            warnings.warn(
                f"No DistributedAdam holds '{strays[0]}' ({len(strays)} such parameters), so nothing "
                "averages its gradient over the ranks. Pass it in, freeze it, or all-reduce it yourself.",
                stacklevel=1,
            )

    def _bystanders(self, model: nn.Module | None) -> dict[str, torch.Tensor]:
        """The model's buffers and frozen parameters, which DDP would also broadcast."""
        if model is None:
            return {}
        own = {id(entry.param) for entry in self.entries}
        return {
            name: tensor
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
            if id(tensor) not in own
            and not tensor.requires_grad
            and tensor.device == self.device
            and (is_ordinary(tensor) or isinstance(tensor, Fp8Weight))
        }

    def _check(
        self,
        model: nn.Module | None,
        order: Sequence[int],
        bystanders: dict[str, torch.Tensor],
        settings: Sequence[str],
    ) -> None:
        # Compared first, so that every rank passes or fails the later checks together.
        lines = [*settings, *map(catalog.describe, self.entries)]
        lines += [f"'{name}' ({t.dtype}, shape {tuple(t.shape)})" for name, t in bystanders.items()]
        lines += [f"'{self.entries[index].name}' next in the model's order" for index in reversed(order)]
        catalog.require_same_on_all_ranks(self.mesh.host, self.mesh.world.rank, lines)
        catalog.check_entries(self.entries, model)

    def _attach(self, model: nn.Module | None, overlap: bool) -> None:
        self.hooks = GradHooks(
            [entry for entry in self.entries if entry.kind.trainable], self.grads, self.params, self.captures
        )
        self._model_hooks = ModelHooks(model, self.entries)
        if overlap:
            self._model_hooks.make_readers_wait(self.params)
        for entry in self.entries:
            if isinstance(entry.param, Fp8Weight):
                wait, target = self.params.wait_for, self.hooks.direct_target
                entry.param.fp8.link = _Link(
                    self.kernels, partial(wait, entry.index), partial(target, entry.index)
                )
