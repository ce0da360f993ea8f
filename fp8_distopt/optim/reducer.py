"""One reduce-scatter of a bucket's gradients, in the format of its wire.

FP32 takes the transport's own. BF16 and FP8 go by all-to-all and are summed in FP32, where a ring would
round at each hop. A rank's own part is never rounded for the wire.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fp8_distopt.comm.transport import Transport, Work
from fp8_distopt.kernels.formats import fp8_wire_bytes
from fp8_distopt.kernels.interface import Kernels, RoundingSeed
from fp8_distopt.layout import CHUNK
from fp8_distopt.optim.buffers import Bucket
from fp8_distopt.optim.pool import Loan, MayWait, Pool
from fp8_distopt.precision import Formats
from fp8_distopt.runtime.profiler import phase


def sent_bytes(formats: Formats, numel: int, ranks: int) -> int:
    if formats.wire.dtype == torch.uint8:
        return ranks * fp8_wire_bytes(numel // ranks // CHUNK)
    return numel * formats.wire.dtype.itemsize


def wire_buffer_bytes(formats: Formats, numel: int, ranks: int) -> int:
    """Room for what arrives, and for what leaves unless that is the gradients as they are held."""
    if formats.wire.dtype.itemsize > 2:
        return 0
    return sent_bytes(formats, numel, ranks) * (1 if formats.wire.dtype == formats.grad.dtype else 2)


class _Reduction:
    """May be waited for twice: by its bucket, and by another that needs its buffers."""

    def __init__(
        self, bucket: Bucket, work: Work, finish: Callable[[], object], loans: Sequence[Loan]
    ) -> None:
        self._pending: tuple[Bucket, Work, Callable[[], object], Sequence[Loan]] | None
        self._pending = (bucket, work, finish, loans)
        for loan in loans:
            loan.in_flight = (work, self.wait)

    def wait(self) -> None:
        if self._pending is None:
            return
        (bucket, work, finish, loans), self._pending = self._pending, None
        bucket.grad_fence.enter()
        with phase("wait for gradients", bucket.number):
            work.wait()
            finish()
        for loan in loans:
            loan.give_back()


@dataclass(frozen=True)
class Reducer:
    transport: Transport
    kernels: Kernels
    wires: Pool
    may_wait: MayWait

    def start(
        self,
        bucket: Bucket,
        whole: torch.Tensor,
        out: torch.Tensor,
        add: bool,
        seed: RoundingSeed,
        loan: Loan | None = None,
    ) -> Work:
        """The sum of this rank's part of `whole` reaches `out`, which may be that very part.

        `loan` is the memory of `whole`, and is given back when the work ends.
        """
        formats, rank, ranks = bucket.formats, self.transport.rank, self.transport.size
        parts, loans = whole.view(ranks, -1, CHUNK), [loan] if loan else []
        own, needed = parts.select(0, rank), wire_buffer_bytes(formats, len(whole), ranks)
        if not needed:
            keep = (lambda: (out.add_ if add else out.copy_)(own)) if loan else lambda: None
            return _Reduction(bucket, self.transport.reduce_scatter(whole), keep, loans)

        loans.append(self.wires.take(needed, self.may_wait))
        halves = loans[-1].buffer(needed, formats.wire.dtype)
        if formats.wire.dtype == formats.grad.dtype:
            outgoing, incoming = whole.view(ranks, -1), halves.view(ranks, -1)
        else:
            outgoing, incoming = (halves.view(2, ranks, -1).select(0, half) for half in range(2))
            if formats.wire.dtype == torch.uint8:
                self.kernels.encode_wire(parts, outgoing, rank)
            else:
                outgoing.copy_(whole.view(ranks, -1))
        work = self.transport.all_to_all(outgoing, incoming)
        return _Reduction(
            bucket, work, lambda: self.kernels.sum_wire(incoming, own, rank, out, add, seed), loans
        )
