"""Reading the sharded state of a parameter."""

from __future__ import annotations

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.kernels.reference.state import decode
from fp8_distopt.layout import Fragment
from fp8_distopt.optim.buffers import Bucket
from fp8_distopt.optim.engine import Engine


class StateAccess:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._entries = {id(entry.param): entry for entry in engine.entries}
        self._homes = {
            placement.index: (number, placement)
            for number, bucket in enumerate(engine.buckets)
            for placement in bucket.plan.placements
        }

    def full_state(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        engine, entry = self._engine, self._entries.get(id(param))
        if entry is None:
            raise UsageError(
                "This tensor is not one of the optimizer's parameters. Pass the parameter itself."
            )
        if not entry.kind.trainable:
            raise UsageError(f"'{entry.name}' is frozen or an integer, so it has no optimizer state.")
        number, placement = self._homes[entry.index]
        bucket = engine.buckets[number]
        engine.params.wait_for(entry.index)
        bucket.weights.reclaim_moved()
        fragment = bucket.plan.fragment(placement, bucket.rank)
        state = {
            key: entry.view(self._join(piece, fragment, placement.numel))
            for key, piece in _pieces(bucket, fragment).items()
        }
        return state | {"step": engine.held.steps[entry.index].clone()}

    def _join(self, piece: torch.Tensor, fragment: Fragment, numel: int) -> torch.Tensor:
        whole = piece.new_zeros(numel)
        whole[fragment.in_param] = piece
        if numel:  # summed as integers, which keeps every bit of a -0 or a NaN
            self._engine.mesh.shards.all_reduce(whole.view(torch.int32), "sum")
        return whole


def _pieces(bucket: Bucket, fragment: Fragment) -> dict[str, torch.Tensor]:
    pieces = (values.view(-1)[: fragment.numel] for values in decode(bucket.shard, fragment.chunks))
    return dict(zip(("master", "exp_avg", "exp_avg_sq"), pieces, strict=True))
