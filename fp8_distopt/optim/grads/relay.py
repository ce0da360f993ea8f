"""Relays BF16 or FP8 gradients to the few ranks that own a bucket, as MPI reduces a long message to one rank.

Sent directly, the bucket would reach its owner once from each rank. So all ranks first sum equal *pieces* of
it in FP32, by the exchange of equal shards, and then *deliver* their pieces to the owners in the wire format.
Each rank still sends about one bucket, and an owner receives about two, on any number of ranks.

In two levels a piece crosses the network to the rank at its own place in the owner's node, which uses all of
that node's ports, and then goes to the owner within the node.

An owner sends zeros for its own shard, and adds its gradients at the end. They may hold an earlier sum, which
must not be rounded to the wire format again.
"""

from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch

from fp8_distopt.comm import unequal
from fp8_distopt.comm.transport import Transport, Work
from fp8_distopt.comm.two_level import TwoLevels, levels
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.layout import CHUNK, ShardSizes
from fp8_distopt.optim.buffers import wire
from fp8_distopt.optim.buffers.pool import Lease
from fp8_distopt.precision import Format, Formats

Parts = Sequence[wire.RelayPart]
Hops = Generator[Work, None, torch.Tensor]


def spread(whole: torch.Tensor, sizes: ShardSizes, parts: Parts, rank: int, rows: torch.Tensor) -> None:
    """Copy the parts into `rows`, which is [ranks, their widths together]. Row r is rank r's piece."""
    for part, columns in zip(parts, rows.split([part.width for part in parts], dim=1), strict=True):
        if part.owner == rank:
            columns.zero_()
            continue
        values = whole.narrow(0, sizes.span(part.owner).start + part.start, part.numel)
        full, rest = divmod(part.numel, part.width)
        columns[:full].copy_(values[: full * part.width].view(full, part.width))
        if full < len(columns):
            columns[full:].zero_()
            columns[full, :rest].copy_(values[full * part.width :])


@dataclass(frozen=True)
class Delivery:
    """Sends from the exchange's scratch space and receives into the copy's. Both are free by then."""

    group: Transport | TwoLevels
    kernels: Kernels
    formats: Formats
    plan: wire.WirePlan
    scratch: Lease

    def run(self, piece: torch.Tensor, parts: Parts) -> Hops:
        """Yield each collective. Return a row from each rank, which is empty unless this one owns a part."""
        *within, across = (level.transport for level in levels(self.group))
        nodes = across.size  # in one level, each rank counts as a node
        values = dict(zip(parts, piece.split([part.width for part in parts]), strict=True))
        by_node = sorted(parts, key=lambda part: part.owner % nodes)
        lengths = {part.owner: self._length(part.width) for part in by_node}
        outgoing = self._outgoing(sum(lengths.values()))
        for part, row in zip(by_node, outgoing.split(list(lengths.values())), strict=True):
            if self.formats.wire is Format.FP8:
                self.kernels.encode_wire(values[part].view(1, -1, CHUNK), row.view(1, -1), 1)
            else:
                row.copy_(values[part])
        to_nodes = Counter[int]()
        for owner, length in lengths.items():
            to_nodes[owner % nodes] += length
        rows = yield from self._hop(across, outgoing, ShardSizes(nodes, to_nodes))

        here = {owner // nodes: length for owner, length in lengths.items() if owner % nodes == across.rank}
        if not within or not here:
            return rows
        sizes = ShardSizes(within[0].size, {place: nodes * length for place, length in here.items()})
        outgoing = self._outgoing(sizes.total)
        for span, columns in zip(sizes.spans.values(), rows.split(list(here.values()), dim=1), strict=True):
            outgoing[span].view(columns.shape).copy_(columns)
        rows = yield from self._hop(within[0], outgoing, sizes)
        return rows.view(self.group.size, rows.shape[1] // nodes)

    def as_second_row(self, received: torch.Tensor, part: wire.RelayPart) -> torch.Tensor:
        """Join the pieces into the second of two rows, for `sum_wire`. The first stands for the owner's."""
        dtype, length = self.formats.wire.dtype, self._length(part.numel)
        start = self.plan.nbytes - 2 * length * dtype.itemsize  # so the second row lies beyond `received`
        rows = self.scratch.part(start, 2 * length, dtype).view(2, length)
        _join(received[:, : part.width], rows[1, : part.numel])
        if self.formats.wire is Format.FP8:  # the codes are followed by four bytes of scale for each chunk
            width, numel = (count + 4 * count // CHUNK for count in (part.width, part.numel))
            _join(received[:, part.width : width], rows[1, part.numel : numel])
        return rows

    def _hop(self, transport: Transport, outgoing: torch.Tensor, sizes: ShardSizes) -> Hops:
        own = outgoing[sizes.span(transport.rank)]
        incoming = self.scratch.part(0, transport.size * len(own), own.dtype).view(transport.size, len(own))
        yield unequal.deliver(transport, outgoing, incoming, sizes)
        if len(own):
            incoming[transport.rank].copy_(own)
        return incoming

    def _length(self, numel: int) -> int:
        return wire.row_bytes(self.formats, numel) // self.formats.wire.dtype.itemsize

    def _outgoing(self, length: int) -> torch.Tensor:
        return self.scratch.part(self.plan.copy_bytes + self.plan.sum_bytes, length, self.formats.wire.dtype)


def _join(rows: torch.Tensor, flat: torch.Tensor) -> None:
    """Fill `flat` from the start of `rows`, whose end is padding."""
    full, rest = divmod(len(flat), width := rows.shape[1])
    flat[: full * width].view(full, width).copy_(rows[:full])
    if rest:
        flat[full * width :].copy_(rows[full, :rest])
