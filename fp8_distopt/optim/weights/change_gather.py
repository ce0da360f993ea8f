"""`gather_changes`: all-gathers how a bucket's FP8 codes differ from those of its last gather.

A rank keeps a private copy of the shard that it last sent, its *base*, and encodes against that
(`kernels/changes.py`). Its peers add the differences to what their buckets hold. That is right only if they
still hold the base, and an edit, a load or another library may have written there since. Nothing tracks such
writes. Instead, in every step each rank takes a checksum of its bucket, with the base in place of its own
shard. Unless all ranks find the same one, the bucket is gathered whole, which makes the copies equal again.

One all-reduce in a step compares the checksums of all buckets, and finds each bucket's *rate*: the bytes per
chunk of its densest message. Every message is padded to that, so the messages are cut as the bucket is.

No checksum covers a write between the step and the decoding. This package's weights wait for their gather
before any write. Another library's cannot, so such a write is noted, and the next step raises an error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.kernels.changes import select_change_kernels
from fp8_distopt.layout import CHUNK
from fp8_distopt.optim.buffers.bucket import Bucket
from fp8_distopt.optim.options import Context
from fp8_distopt.runtime import allocation, devices
from fp8_distopt.runtime.profiler import profile_range

_CANNOT_CAPTURE = (
    "gather_changes=True reads the size of each message on the host, which a CUDA graph cannot capture. "
    "Turn off one of the two."
)
_WRITTEN_EARLY = (
    "A Transformer Engine weight was written through a reference kept from before step(), while its new "
    "values were still arriving. The write is lost, and the last iteration ran on wrong weights. Call "
    "optimizer.wait_for_params() before such a write."
)


class ChangeBytes(NamedTuple):
    """What the option adds to one rank's memory report."""

    held: int  # the bases
    saved: int  # in a step, against gathering every bucket whole


class _Encoded(NamedTuple):
    message: torch.Tensor
    checksum: torch.Tensor
    rate: torch.Tensor


class ChangeGather:
    """For each bucket, a step calls `encode`, gathers what `with_messages` returns, and calls `decode`."""

    def __init__(self, buckets: Sequence[Bucket], context: Context) -> None:
        device = buckets[0].weights.buffer.device
        if context.options.schedule.captures_gathers:
            raise ConfigError(_CANNOT_CAPTURE)
        if devices.is_xla(device):
            raise ConfigError(
                "gather_changes=True sends messages of a new size in every step, and XLA would compile a "
                "program for each size. Turn it off."
            )
        self._transport, self._cuda_graphs = context.mesh.shards, context.cuda_graphs
        self._kernels = select_change_kernels(context.options.kernels, device)
        self._bases: dict[Bucket, torch.Tensor] = {}
        for bucket in buckets:
            own = bucket.weights.own_weights
            self._bases[bucket] = allocation.zeros(len(own), dtype=own.dtype, device=device).copy_(own)
        self._encoded: dict[Bucket, _Encoded] = {}
        self._messages: dict[Bucket, torch.Tensor] = {}  # of all ranks, unless the bucket goes whole
        self._saved_bytes = 0  # by the last step
        self._written_early = torch.zeros((), dtype=torch.int64, device=device)  # on this rank
        self._any_written_early = False

    def count_bytes(self) -> ChangeBytes:
        return ChangeBytes(sum(base.nbytes for base in self._bases.values()), self._saved_bytes)

    def encode(self, bucket: Bucket) -> None:
        """Encode this rank's updated shard, which becomes the base. It is collective for the last bucket."""
        if self._cuda_graphs.is_capturing:
            raise UsageError(_CANNOT_CAPTURE)
        if (base := self._bases.get(bucket)) is None:
            return
        self._messages.pop(bucket, None)
        codes, own, kernels = bucket.weights.buffer, bucket.plan.shard(bucket.rank), self._kernels
        parts = (codes[: own.start], 0), (base, own.start), (codes[own.stop :], own.stop)
        checksums = [kernels.checksum(part, start // CHUNK) for part, start in parts if len(part)]
        checksum, message = sum(checksums[1:], checksums[0]), torch.empty_like(base)
        if chunks := len(base) // CHUNK:
            rate = (kernels.encode(codes[own], base, message) + (chunks - 1)) // chunks
        else:
            rate = torch.zeros_like(checksum)
        self._encoded[bucket] = _Encoded(message, checksum, rate)
        if len(self._encoded) == len(self._bases):
            with profile_range("agree on changes"):
                self._agree()

    def with_messages(self, bucket: Bucket, buffers: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the buffers to gather, with the messages in place of the codes if the ranks so agreed."""
        return [
            self._messages.get(bucket, each) if each is bucket.weights.buffer else each for each in buffers
        ]

    def _agree(self) -> None:
        """Collective. Decide how each bucket is gathered. This is a step's only read on the host."""
        encoded, self._encoded, self._saved_bytes = self._encoded, {}, 0
        # The largest complement is the complement of the smallest checksum.
        cells = [x for own in encoded.values() for x in (own.rate, own.checksum, ~own.checksum)]
        self._transport.all_reduce(table := torch.stack([self._written_early, *cells]), "max")
        self._written_early.zero_()
        table = table.cpu()
        self._any_written_early = bool(table[0])
        for bucket, (rate, largest, complement) in zip(encoded, table[1:].view(-1, 3).tolist(), strict=True):
            if largest == ~complement and rate < CHUNK:
                message, own = encoded[bucket].message, _in_messages(bucket.plan.shard(bucket.rank), rate)
                self._messages[bucket] = messages = message.new_zeros(bucket.plan.numel // CHUNK * rate)
                messages[own] = message[: own.stop - own.start]
                self._saved_bytes += bucket.plan.numel - len(messages)

    def decode(self, bucket: Bucket) -> None:
        """Apply the peers' messages, once they are gathered."""
        if bucket.key.is_external and (base := self._bases.get(bucket)) is not None:
            self._written_early |= (bucket.weights.own_weights != base).any()
        if (messages := self._messages.pop(bucket, None)) is None:
            return
        devices.keep_for_current_stream(messages)  # forward may run on another stream than the step
        codes, rate = bucket.weights.buffer, len(messages) * CHUNK // bucket.plan.numel
        for span, shards in _peer_shards(bucket):
            self._kernels.decode(
                messages[_in_messages(span, rate)].view(shards, -1), codes[span].view(shards, -1)
            )

    def require_no_early_write(self) -> None:
        """Raise on all ranks if the last `encode` has learned of a write during the gathers before it."""
        if self._any_written_early:
            self.forget_early_write()
            raise UsageError(_WRITTEN_EARLY)

    def forget_early_write(self) -> None:
        self._any_written_early = False


def change_gather_for(buckets: Sequence[Bucket], context: Context) -> ChangeGather | None:
    """Return None unless the option is on, and there are FP8 codes to send to other ranks."""
    fp8 = [bucket for bucket in buckets if bucket.key.fp8_format is not None]
    applies = context.options.gather_changes and fp8 and context.mesh.shards.size > 1
    return ChangeGather(fp8, context) if applies else None


def _in_messages(span: slice, rate: int) -> slice:
    return slice(span.start // CHUNK * rate, span.stop // CHUNK * rate)


def _peer_shards(bucket: Bucket) -> list[tuple[slice, int]]:
    """Return the other ranks' shards, as spans of the bucket with the number of equal shards in each."""
    plan, rank = bucket.plan, bucket.rank
    if plan.sizes is not None:
        return [(span, 1) for owner, span in plan.sizes.spans.items() if owner != rank]
    own = plan.shard(rank)
    sides = (slice(0, own.start), rank), (slice(own.stop, plan.numel), plan.ranks - rank - 1)
    return [(span, shards) for span, shards in sides if shards]
