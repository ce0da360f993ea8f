"""Gradient norms that are asked for before or after a step, and the factor that the step will apply."""

from __future__ import annotations

import torch

from fp8_distopt.comm.transport import Transport
from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.engine import Engine
from fp8_distopt.optim.grad_sync import Call

Chosen = frozenset[int] | None  # parameters' indices, or all
_MASKS_KEPT = 1024


def chunk_owners(engine: Engine) -> torch.Tensor:
    """The parameter's index for each sum that `Update.measure` returns. There must be a bucket."""
    return torch.cat([bucket.shard.owners for bucket in engine.buckets])


def check_max_norm(max_norm: float) -> None:
    if isinstance(max_norm, bool) or not max_norm > 0:
        raise ConfigError(f"max_norm={max_norm!r} is impossible. Pass a number above 0.")


class Norms:
    """Norms are of the plain sums, and are remembered until the gradients change. Scaling touches none.

    None stands for the last choice of parameters, if there was one. With `job`, a norm covers all its ranks.
    """

    def __init__(self, engine: Engine, job: Transport | None) -> None:
        self._engine, self._job = engine, job
        self._one = torch.ones((), dtype=torch.float32, device=engine.device)
        self._masks: dict[tuple[Chosen, int], torch.Tensor] = {}  # a graph capture could not make one
        self._known: dict[Chosen, torch.Tensor] = {}
        self._seen = self._version()
        self._spent = False  # a step has consumed the gradients, and left each chunk's sum of squares
        self.factor = self._one

    @property
    def is_scaled(self) -> bool:
        return self.factor is not self._one and not self._spent

    def scale(self, factor: torch.Tensor) -> None:
        self.factor = self.factor * factor.detach().reshape(()).to(self._one.device)

    def forget(self) -> None:
        self._known.clear()
        self.factor, self._spent = self._one, False

    def catch_up(self) -> None:
        if self._seen != self._version():
            self._seen = self._version()
            self._known.clear()
            if self._spent:
                self.forget()

    def begin_step(self) -> None:
        if self._spent:
            self.forget()

    def end_step(self) -> None:
        self._spent = True
        if self._job is None:
            self._known[None] = self._engine.update.squares_sum.sqrt()

    def sum(self) -> None:
        """Collective."""
        self._engine.params.launch_all()
        self._engine.hooks.sum_so_far()

    def of(self, chosen: Chosen, force: bool) -> torch.Tensor:
        """Collective, unless it is known."""
        engine = self._engine
        engine.hooks.collect()
        self.catch_up()
        if chosen in self._known and not force:
            return self._known[chosen]
        if self._spent:
            engine.hooks.meet(Call.LAST_NORM)
        else:
            self.sum()
            engine.update.measure()
        squares = engine.held.squares
        if chosen is not None and engine.buckets:
            squares = torch.where(self._mask(chosen).index_select(0, chunk_owners(engine)), squares, 0)
        total = squares.sum() if engine.mesh.replicas.rank == 0 else squares.new_zeros(())
        if self._job is not None:
            total = total.float()  # ranks with other parameters may not have FP64 ones
        (self._job or engine.mesh.world).all_reduce(total, "sum")
        self._known[chosen] = self._known[None] = total.sqrt()
        return self._known[chosen]

    def _mask(self, chosen: frozenset[int]) -> torch.Tensor:
        count = len(self._engine.entries)
        if (chosen, count) not in self._masks:
            if len(self._masks) >= _MASKS_KEPT and not self._engine.captures.has_step:
                self._masks.clear()
            flags = [index in chosen for index in range(count)]
            self._masks[chosen, count] = torch.tensor(flags, device=self._engine.device)
        return self._masks[chosen, count]

    def _version(self) -> tuple[int, int]:
        return self._engine.layouts, self._engine.grads.version
