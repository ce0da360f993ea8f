"""Joins the shards of buckets of one kind, so that a GPU's launches do not grow with the buckets."""

from collections.abc import Sequence

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.kernels.interface import JoiningKernels, Kernels, Shard
from fp8_distopt.optim.buffers.bucket import Bucket
from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer
from fp8_distopt.optim.buffers.param_table import BucketKey
from fp8_distopt.runtime.profiler import profile_range
from fp8_distopt.runtime.tensors import has_values


class Joiner:
    """Call `join` while building: a CUDA graph capture could not copy a new table to the device.

    `kinds` lists the buckets of which this rank has a shard, by key, in the order that forward needs them.
    """

    def __init__(self, buffer: ParamAndGradBuffer, kernels: Kernels) -> None:
        self._kernels = kernels if isinstance(kernels, JoiningKernels) else None
        self._all_squares, self._squares = buffer.chunk_squares, buffer.squares_by_bucket
        self._joined: dict[tuple[Bucket, ...], Shard | None] = {}
        self.kinds: dict[BucketKey, list[Bucket]] = {}
        for bucket in reversed(buffer.buckets):
            if not bucket.is_empty_here:
                self.kinds.setdefault(bucket.key, []).append(bucket)
        self._joined_kinds: list[Shard] = []
        self._left_out: set[int] = set()
        for buckets in self.kinds.values():
            if (shards := self.join(buckets)) is None:
                self._left_out.update(bucket.number for bucket in buckets)
            else:
                self._joined_kinds.append(shards)
        # A program can reach the storages of these, through `.grad` or a weight's codes.
        exposed = (tensor for b in buffer.buckets for tensor in (b.shard.grad, b.shard.weight))
        self._exposed = list(filter(has_values, exposed)) if self._kernels else []
        self._addresses = list(map(torch.Tensor.data_ptr, self._exposed))

    def join(self, buckets: Sequence[Bucket]) -> Shard | None:
        """Return one shard for these buckets of a kind, or None if each needs a launch of its own."""
        if self._kernels is None or len(buckets) < 2:
            return None
        if (key := tuple(buckets)) not in self._joined:
            squares = [self._squares[bucket.number] for bucket in buckets]
            self._joined[key] = self._kernels.join_shards([bucket.shard for bucket in buckets], squares)
        return self._joined[key]

    def require_unmoved(self) -> None:
        """Call it before a joined launch, which would otherwise use memory that has been freed."""
        if list(map(torch.Tensor.data_ptr, self._exposed)) != self._addresses:
            raise UsageError(
                "The memory of the optimizer's gradients or weights has been moved, as by resize_() on a "
                "storage, but its kernels hold the addresses. Leave it in place. To free it for a while, "
                "save the state, delete the optimizer, and build another later."
            )

    def sum_squares(self) -> set[int]:
        """Write the joined buckets' `chunk_squares`, and return the numbers of the buckets that are left."""
        self.require_unmoved()
        for shards in self._joined_kinds:
            assert self._kernels is not None
            with profile_range("norm"):
                self._kernels.sum_joined_squares(shards, self._all_squares)
        return self._left_out

    def tensors(self) -> list[torch.Tensor]:
        return [vars(shards)["segments"] for shards in self._joined.values() if shards is not None]
