"""One reduce-scatter of one bucket's gradients, in its wire format.

FP32 uses the transport's own reduce-scatter. BF16 and FP8 go by all-to-all and are summed in FP32, where a
ring would round at each hop. A rank's own part is never rounded to the wire format.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fp8_distopt.comm.transport import Transport, Work
from fp8_distopt.kernels.interface import Kernels, RoundingSeed
from fp8_distopt.layout import CHUNK
from fp8_distopt.optim.buffers.bucket import Bucket
from fp8_distopt.optim.buffers.param_and_grad_buffer import wire_buffer_bytes
from fp8_distopt.optim.buffers.pool import Lease, Pool, TimedWait
from fp8_distopt.precision import Format
from fp8_distopt.runtime.profiler import profile_range


class _Reduction:
    """A reduction in flight. It may be waited for twice: by its bucket, and by one that needs its leases."""

    def __init__(
        self, bucket: Bucket, work: Work, finish: Callable[[], object], leases: Sequence[Lease]
    ) -> None:
        self._pending: tuple[Bucket, Work, Callable[[], object], Sequence[Lease]] | None
        self._pending = (bucket, work, finish, leases)
        for lease in leases:
            lease.in_flight = (work, self.wait)

    def wait(self) -> None:
        if self._pending is None:
            return
        (bucket, work, finish, leases), self._pending = self._pending, None
        bucket.grad_fence.wait_for_last_stream()
        with profile_range("wait for gradients", bucket.number):
            work.wait()
            finish()
        for lease in leases:
            lease.release()


@dataclass(frozen=True)
class Reducer:
    transport: Transport
    kernels: Kernels
    wire_pool: Pool
    wait_with_timeout: TimedWait
    inspect: Callable[[int, torch.Tensor], None] | None = None  # see `Schedule.inspect_grads`

    def launch(
        self,
        bucket: Bucket,
        whole: torch.Tensor,
        out: torch.Tensor,
        add: bool,
        seed: RoundingSeed,
        lease: Lease | None = None,
    ) -> Work:
        """Sum this rank's part of `whole` over the ranks, into `out`, which may be that same part.

        `lease` is the memory of `whole`, and is released when the reduction completes.
        """
        if self.inspect is not None:
            self.inspect(bucket.number, whole)
        formats, rank, ranks = bucket.formats, self.transport.rank, self.transport.size
        parts, leases = whole.view(ranks, -1, CHUNK), [lease] if lease else []
        own, needed = parts.select(0, rank), wire_buffer_bytes(formats, len(whole), ranks)
        if not needed:
            keep = (lambda: (out.add_ if add else out.copy_)(own)) if lease else lambda: None
            return _Reduction(bucket, self.transport.reduce_scatter(whole), keep, leases)

        leases.append(self.wire_pool.acquire(needed, self.wait_with_timeout))
        scratch = leases[-1].buffer(needed, formats.wire.dtype)
        if formats.wire is formats.grad:
            outgoing, incoming = whole.view(ranks, -1), scratch.view(ranks, -1)
        else:
            outgoing, incoming = (scratch.view(2, ranks, -1).select(0, half) for half in range(2))
            if formats.wire is Format.FP8:
                self.kernels.encode_wire(parts, outgoing, rank)
            else:
                outgoing.copy_(whole.view(ranks, -1))
        work = self.transport.all_to_all(outgoing, incoming)
        return _Reduction(
            bucket, work, lambda: self.kernels.sum_wire(incoming, own, rank, out, add, seed), leases
        )
