"""Builds the optimizer's parts around its parameters, and takes them apart again."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt import comm, ownership
from fp8_distopt.comm.agreement import first_difference
from fp8_distopt.comm.transport import LocalTransport, Transport
from fp8_distopt.errors import ConfigError, RankMismatchError, UsageError
from fp8_distopt.fp8.frozen import drop_master_if_frozen
from fp8_distopt.fp8.lookup import storage_of
from fp8_distopt.fp8.matmul import Destination
from fp8_distopt.kernels import select_kernels
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.optim import catalog
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.fusion import Fusion
from fp8_distopt.optim.grad_hooks import GradHooks
from fp8_distopt.optim.grad_sync import GradSync
from fp8_distopt.optim.holdings import Holdings, Sharing, bucket_cap
from fp8_distopt.optim.hyper import HyperTable
from fp8_distopt.optim.loss_scale import LossScale
from fp8_distopt.optim.marks import Section
from fp8_distopt.optim.model_hooks import ModelHooks
from fp8_distopt.optim.param_sync import ParamSync
from fp8_distopt.optim.update import Update
from fp8_distopt.optim.weights import broadcast_in_place
from fp8_distopt.precision import resolve_precision
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.graphs import GraphState
from fp8_distopt.runtime.tensors import is_ordinary


@dataclass(frozen=True)
class Options:
    bucket_cap_mb: float | None
    shard_grads: bool
    shard_size: int | None
    overlap_grad_sync: bool
    overlap_param_sync: bool
    kernels: str
    transport: str | Transport
    check_replicas_every: int | None = None
    gather_one_ahead: bool = False
    broadcast_bystanders: bool = True

    def __post_init__(self) -> None:
        for name, unit in (("shard_size", "ranks"), ("check_replicas_every", "steps")):
            if (count := getattr(self, name)) is not None and (type(count) is not int or count < 1):
                raise ConfigError(f"{name}={count!r} is impossible. Pass a count of {unit}, or None.")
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


@dataclass(frozen=True)
class Roster:
    """Parameters that have passed the checks on every rank."""

    entries: list[Entry]
    order: list[int]
    groups: int


def _in_own_precision(entry: Entry) -> Entry:
    kind = entry.kind
    if kind.section.precision is None or kind.formats is None:
        return entry
    return replace(entry, kind=replace(kind, formats=kind.section.precision.formats(kind.formats.weight)))


class Engine:
    """Never refers to the optimizer object, so that dropping that object releases the parameters."""

    @torch.no_grad()
    def __init__(
        self,
        groups: Sequence[dict[str, Any]],
        model: nn.Module | None,
        process_group: dist.ProcessGroup | None,
        options: Options,
        sections: Mapping[int, Section] | None = None,
    ) -> None:
        self._sections = sections
        self.precedence: dict[int, int] = {}  # by id: these fill the buckets of later layouts first
        self.layouts = 0  # how many it has had
        self.pinned = False  # the program holds views of the gradients
        self.device = next(param for group in groups for param in group["params"]).device
        devices.require_supported_mode(self.device)
        self.mesh = mesh = comm.connect(process_group, self.device, options.transport)
        self._model = weakref.ref(model) if model is not None else lambda: None
        self._options, self._shard_size = options, options.shard_size or mesh.world.size
        self._cap_mb = bucket_cap(options.bucket_cap_mb, self.device, self._shard_size)
        self._released_because: str | None = None
        try:
            roster = self.check_roster(groups)
            self.kernels = select_kernels(options.kernels, self.device)
            mesh.split(self._shard_size)
        except Exception:
            mesh.close()
            raise
        self.captures, self.loss_scale = GraphState(self.device), LossScale()
        self._build(roster)
        for tensor in self._bystanders(self.entries).values():
            if mesh.world.size > 1:
                broadcast_in_place(tensor, mesh.world)
            drop_master_if_frozen(tensor)
        self._maybe_strays = (
            list(model.named_parameters()) if model is not None and mesh.world.size > 1 else []
        )

    def check_roster(self, groups: Sequence[dict[str, Any]], stateful: Collection[int] = ()) -> Roster:
        """Collective. Changes nothing."""
        model = self._model()
        entries = list(map(_in_own_precision, catalog.list_entries(groups, model, stateful, self._sections)))
        order = catalog.arrival_order(entries, model)
        order.sort(key=lambda index: self.precedence.get(id(entries[index].param), len(self.precedence)))
        # Compared first, so that every rank passes or fails the later checks together.
        lines = [f"shard_size={self._shard_size}", f"bucket_cap_mb={self._cap_mb}"]
        lines += [f"{key}={getattr(self._options, key)}" for key in ("shard_grads", "check_replicas_every")]
        lines += [f"{resolve_precision(g['precision'])} in group {n}" for n, g in enumerate(groups)]
        lines += map(catalog.describe, entries)
        lines += [f"'{n}' ({t.dtype}, shape {tuple(t.shape)})" for n, t in self._bystanders(entries).items()]
        lines += [f"'{entries[index].name}' next in the model's order" for index in reversed(order)]
        if difference := first_difference(self.mesh.control, lines):
            raise RankMismatchError(
                f"{difference} Build the same model and the same optimizer on every rank of the group."
            )
        catalog.check_entries(entries, model)
        return Roster(entries, order, len(groups))

    def rebuild(self, roster: Roster) -> None:
        """Collective. New buckets, with the same weights and counters but no state."""
        counters, max_norm, paused = self.update.counters(), self.update.max_norm, self.grads.paused
        admit, on_cleared = self.hooks.admit, self.hooks.on_cleared
        self._take_apart()
        self._build(roster)
        self.hooks.admit, self.hooks.on_cleared = admit, on_cleared
        self.update.restore_counters(counters)
        self.update.max_norm.copy_(max_norm)
        self.grads.paused = paused

    def require_alive(self) -> None:
        if self._released_because is not None:
            raise UsageError(
                f"This optimizer can no longer be used: {self._released_because}. Use a new one."
            )

    def wait_for_params(self) -> None:
        if self._released_because is None:
            self.params.wait_for_all()

    def assign_settings(self, number: int, group: Mapping[str, Any]) -> None:
        self.hyper.assign(number, group)

    def settle_weights(self) -> None:
        """Ends the gathers, and takes back parameters that the program has pointed elsewhere."""
        self.params.wait_for_all()
        for bucket in self.buckets:
            bucket.weights.reclaim_moved()

    def update_and_gather(self) -> None:
        """Collective. Runs Adam with the coefficients as they stand, and starts the gathers."""
        self.update.run_fp8()
        for bucket in reversed(self.buckets):  # the order in which forward needs them
            if not bucket.agrees:
                self.update.run(bucket)
            self.params.start(bucket)
        self.params.end_step()
        devices.run_traced(self.device)
        # Makes autograd refuse a graph from before this step, as it does after any optimizer's.
        torch.autograd.graph.increment_version(self._trained_params)

    def waking(self) -> list[Entry]:
        """Parameters without state that AdamW would now update."""
        return [
            entry for entry in self.stateless if entry.param.requires_grad or entry.param.grad is not None
        ]

    def release(self, reason: str, alone: bool = False) -> None:
        """A rank that may be `alone` leaves queued gathers to whoever reads those weights."""
        if self._released_because is not None:
            return
        self._released_because = reason
        if hasattr(self, "hooks"):  # not if a rebuild has failed
            self._take_apart(alone)
        self.mesh.close()
        del self.mesh

    def warn_of_strays(self) -> None:
        """At the first step, by when any other optimizer has been built."""
        named, self._maybe_strays = self._maybe_strays, []
        strays = [name for name, param in named if param.requires_grad and ownership.owner_of(param) is None]
        if strays:
            warnings.warn(
                f"No DistributedAdam holds '{strays[0]}' ({len(strays)} such parameters), so nothing "
                "averages its gradient over the ranks. Pass it in, freeze it, or all-reduce it yourself.",
                stacklevel=1,
            )

    def _bystanders(self, entries: Sequence[Entry]) -> dict[str, torch.Tensor]:
        """The model's buffers and frozen parameters, which DDP would also broadcast."""
        if (model := self._model()) is None or not self._options.broadcast_bystanders:
            return {}
        own = {id(entry.param) for entry in entries}
        return {
            name: tensor
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
            if id(tensor) not in own
            and not tensor.requires_grad
            and tensor.device == self.device
            and (is_ordinary(tensor) or storage_of(tensor) is not None)
        }

    def _build(self, roster: Roster) -> None:
        mesh, options, entries = self.mesh, self._options, roster.entries
        self.layouts += 1
        self.entries, params = entries, [entry.param for entry in entries]
        self.trained = [entry for entry in entries if entry.kind.trainable]
        self.stateless = [entry for entry in entries if not entry.kind.trainable]
        self.members: list[list[torch.Tensor]] = [[] for _ in range(roster.groups)]
        for entry in entries:
            self.members[entry.group].append(entry.param)
        self._trained_params = [entry.param for entry in self.trained]
        self.entry_of = {id(entry.param): entry for entry in entries}
        ownership.release_owners(params, "a newer optimizer took over its parameters")
        scatters = not isinstance(mesh.shards, LocalTransport)
        sharing = Sharing(
            mesh.shards.rank, self._shard_size, mesh.replicas.size, scatters, options.shard_grads and scatters
        )
        self.held = held = Holdings(
            entries,
            roster.order,
            sharing,
            self._cap_mb,
            lambda weights: weights.pack(mesh.world, mesh.control),
        )
        self.buckets = held.buckets
        self.update = Update(held, mesh, self.kernels, self.captures)
        self.hyper = HyperTable(roster.groups, self.update.grad_norm.dtype, self.device, self.captures)
        self.params = ParamSync(
            held.buckets, mesh.shards, self.kernels, self.captures, options.gather_one_ahead
        )
        self.grads = GradSync(held, mesh, self.kernels, self.captures, options.overlap_grad_sync)
        may_overlap = scatters and not devices.is_traced(self.device)
        self._attach(self._model(), overlap=options.overlap_param_sync and may_overlap)
        ownership.claim(params, self)
        devices.run_traced(self.device)

    def _take_apart(self, alone: bool = False) -> None:
        current = True
        # Peers may still need this rank's shard. If they have died, that is not the error to report.
        with contextlib.suppress(RuntimeError):
            if alone:
                current = self.params.finish_launched()
            else:
                self.params.wait_for_all()
        self.hooks.remove()
        self.fusion.remove()
        if current:
            self._model_hooks.remove()
        for entry in self.entries:
            if entry.fp8 is not None:
                entry.fp8.release()
                wait = partial(self.params.wait_for, entry.index)
                entry.fp8.link = None if current else _Link(self.kernels, wait, lambda: None)
        ownership.disclaim((entry.param for entry in self.entries), self)
        self.held.pool.close()
        self.held.wires.close()
        del self.buckets, self.held, self.update, self.params, self.grads, self.hooks

    def _attach(self, model: nn.Module | None, overlap: bool) -> None:
        self._model_hooks = ModelHooks(model, self.entries)
        self.hooks = GradHooks(self.trained, self.grads, self.params, self.captures, self.loss_scale)
        self.fusion = Fusion(self.entries, model, self.hooks)
        if overlap:
            self._model_hooks.make_readers_wait(self.params)
        for entry in self.entries:
            if entry.fp8 is not None:
                wait, target = self.params.wait_for, self.hooks.direct_target
                entry.fp8.link = _Link(self.kernels, partial(wait, entry.index), partial(target, entry.index))
