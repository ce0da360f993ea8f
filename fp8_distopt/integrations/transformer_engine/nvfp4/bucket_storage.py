"""The weight storage of a bucket of NVFP4 weights.

The update kernel sees a shard of FP32 weights, which are the masters. Each rank then measures its part of
every block, a MAX all-reduce completes the blocks that shards cut through, and each rank casts its shard.
Only the codes are gathered, since every rank computes all scales from the same amaxes.

A *run* is 16 consecutive elements of a row. It lies in one weight, one shard and one rowwise block.
"""

import itertools
from collections.abc import Sequence
from typing import cast

import torch

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.transport import Collectives, LocalTransport
from fp8_distopt.comm.unequal import all_gather
from fp8_distopt.comm.user_buffers import Allocator
from fp8_distopt.fp8.master import MasterPiece
from fp8_distopt.integrations.transformer_engine.initial_values import LEFT_MASTER, drop_initial_values
from fp8_distopt.integrations.transformer_engine.nvfp4 import codec
from fp8_distopt.integrations.transformer_engine.nvfp4.codec import BLOCK
from fp8_distopt.integrations.transformer_engine.nvfp4.tensor import Nvfp4Weight
from fp8_distopt.kernels.interface import Kernels, Shard
from fp8_distopt.layout import BucketPlan, Fragment
from fp8_distopt.optim.buffers.initial_masters import Band, initial_masters
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.runtime import allocation, slabs


class _Blocks:
    """The blocks of one copy of a bucket's weights, and that copy's codes in the weights' own order.

    `amaxes` has a row for each `height` x 16 elements. That row has one entry, or 16 if each column is a
    block. The last row is for the padding at the end of the bucket, which counts as one more weight.
    """

    def __init__(
        self,
        shapes: Sequence[tuple[int, ...]],
        fragments: Sequence[Fragment],
        height: int,
        width: int,
        codes: torch.Tensor,
        own: slice,
    ) -> None:
        device = codes.device
        self.codes, self.own_codes = codes, codes[own.start // 2 : own.stop // 2].view(-1, BLOCK // 2)
        self.counts = [rows // height * columns // BLOCK for rows, columns in shapes] + [1]
        self._firsts = [0, *itertools.accumulate(self.counts)]
        self.amaxes = allocation.zeros(sum(self.counts), width, dtype=torch.float32, device=device)
        self.weight_of_row = torch.arange(len(self.counts), device=device).repeat_interleave(
            torch.tensor(self.counts, device=device), output_size=len(self.amaxes)
        )
        self.row_of_run = torch.full((len(self.own_codes),), len(self.amaxes) - 1, device=device)
        self.slabs = slabs.spans(len(self.own_codes), device, BLOCK)  # of runs
        first = 0
        for (_, columns), fragment, count in zip(shapes, fragments, self.counts, strict=False):
            for at in fragment.split(slabs.slab_numel(device)):
                runs, across = torch.arange(at.numel // BLOCK, device=device), columns // BLOCK
                runs += at.param_start // BLOCK
                target = self.row_of_run.narrow(0, at.shard_start // BLOCK, len(runs))
                target.copy_(first + runs // (across * height) * across + runs % across)
            first += count

    def measure(self, runs: slice, magnitudes: torch.Tensor) -> None:
        """Raise `amaxes` to those of some runs of this rank's shard."""
        sizes = magnitudes.amax(dim=1, keepdim=True) if self.amaxes.shape[1] == 1 else magnitudes
        self.amaxes.scatter_reduce_(0, self.row_of_run[runs].unsqueeze(1).expand_as(sizes), sizes, "amax")

    def of_rows(self, runs: slice, table: torch.Tensor) -> torch.Tensor:
        """Look up each run's entry in a table with one for each row of `amaxes`."""
        return table.index_select(0, self.row_of_run[runs])

    def of_weights(self, runs: slice, table: torch.Tensor) -> torch.Tensor:
        """Look up each run's entry in a table with one for each weight, as a column."""
        return table.index_select(0, self.of_rows(runs, self.weight_of_row)).unsqueeze(1)

    def scales(self, number: int, amax: torch.Tensor) -> torch.Tensor:
        """Return the scales of one weight, whose amax that is."""
        amaxes = self.amaxes.narrow(0, self._firsts[number], self.counts[number])
        scales = torch.empty_like(amaxes, dtype=torch.uint8)
        for rows in slabs.spans(len(amaxes), amaxes.device, BLOCK * amaxes.shape[1]):
            scales[rows] = codec.block_scales(amaxes[rows], amax)
        return scales


class Nvfp4BucketStorage(WeightStorage):
    """Two codes a byte. Weights with blocks of 1x16 gather a second buffer, for their columnwise copy."""

    def __init__(self, plan: BucketPlan, table: ParamTable, rank: int, sent: Allocator) -> None:
        super().__init__(plan, table, rank, sent, per_item=2)
        self._weights = [cast(Nvfp4Weight, info.external) for info, _ in self.members]
        self._fragments = [plan.fragment(placement, rank) for placement in plan.placements]
        self._shards: Collectives = LocalTransport()
        self._copies: list[_Blocks] = []
        if self.key.formats is None:
            return
        device, shapes, height = table.device, [w.shape for w in self._weights], self._weights[0].block_rows
        self.own_weights = allocation.zeros(plan.own_numel(rank), dtype=torch.float32, device=device)
        first = self.members[0][0]
        self._cast_via = first.param.dtype if first.attributes.fp4_via_dtype else torch.float32
        self._amaxes = self.own_weights.new_zeros(len(shapes) + 1)
        self._copies.append(_Blocks(shapes, self._fragments, height, 1, self.buffer, plan.shard(rank)))
        if height == 1:
            codes = sent.zeros(len(self.buffer), dtype=torch.uint8, device=device)
            self._copies.append(_Blocks(shapes, self._fragments, BLOCK, BLOCK, codes, plan.shard(rank)))

    def pack(self, mesh: Mesh, shard: Shard | None) -> None:
        self._shards = mesh.shards
        for weight, (_, placement) in zip(self._weights, self.members, strict=True):
            weight.move_codes(self.buffer.narrow(0, placement.offset // 2, placement.numel // 2))
            weight.broadcast(mesh.world)
        if shard is None:
            return
        self._init_masters(mesh)
        self.sync_user_writes()  # they are stale if a load has come since
        self.before_gather()
        for codes in self.buffers_to_gather():
            all_gather(mesh.shards, codes, self.plan.sizes_in(len(codes))).wait()
        self._update_tensors()

    def sync_user_writes(self) -> None:
        """Replace each master that no longer rounds to its code by the weight's value, on the device."""
        for weight, (info, _) in zip(self._weights, self.members, strict=True):
            info.require_unchanged()
            weight.copy_from_tensor()
        blocks, masters = self._copies[0], self.own_weights.view(-1, BLOCK)
        scale = self.buffer.new_zeros(len(blocks.amaxes), 1)
        for weight, own in zip(self._weights, scale.split(blocks.counts), strict=False):
            own.view_as(weight.block_scales).copy_(weight.block_scales)
        amaxes = torch.cat([*(w.rowwise.amax.view(1) for w in self._weights), masters.new_zeros(1)])

        def stored(runs: slice) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
            return (
                codec.unpack(blocks.own_codes[runs]),
                blocks.of_rows(runs, scale),
                blocks.of_weights(runs, amaxes),
            )

        def replace(runs: slice, where: torch.Tensor, codes: torch.Tensor, *scaling: torch.Tensor) -> None:
            values = codec.decode(codes).mul_(codec.units(*scaling))
            torch.where(where, values, masters[runs], out=masters[runs])

        majority = blocks.row_of_run.new_zeros(len(amaxes))
        for runs in blocks.slabs:
            codes, *scaling = stored(runs)
            expected, is_zero = (
                codec.encode(self._runs(runs) * codec.multipliers(*scaling)),
                codec.is_zero(codes),
            )
            differs = (codes != expected) & ~(is_zero & codec.is_zero(expected))
            votes = (differs & ~is_zero).sum(1) * 2 - BLOCK
            majority.index_add_(0, blocks.of_rows(runs, blocks.weight_of_row), votes)
            replace(runs, differs, codes, *scaling)
        for runs in blocks.slabs:  # where most got new values, as in a load, the rest fit by chance
            replace(runs, blocks.of_weights(runs, majority > 0), *stored(runs))

    def before_save(self) -> None:
        self.sync_user_writes()

    def before_gather(self) -> None:
        """Collective. Cast this rank's masters."""
        rowwise = self._copies[0]
        for blocks in self._copies:
            blocks.amaxes.zero_()
            for runs in blocks.slabs:
                blocks.measure(runs, self._runs(runs).abs())
            self._shards.all_reduce(blocks.amaxes.view(torch.int32), "max")  # as integers: NaN is the largest
        self._amaxes.zero_().scatter_reduce_(0, rowwise.weight_of_row, rowwise.amaxes.view(-1), "amax")
        for runs in rowwise.slabs:
            masters, amaxes = self._runs(runs), rowwise.of_weights(runs, self._amaxes)
            for blocks in self._copies:
                scales = codec.block_scales(blocks.of_rows(runs, blocks.amaxes), amaxes)
                blocks.own_codes[runs].copy_(
                    codec.pack(codec.encode(masters * codec.multipliers(scales, amaxes)))
                )

    def buffers_to_reduce(self) -> list[torch.Tensor]:
        return [blocks.amaxes for blocks in self._copies]

    def buffers_to_gather(self) -> list[torch.Tensor]:
        return [blocks.codes for blocks in self._copies]

    def after_gather(self, kernels: Kernels) -> None:
        self._update_tensors()

    def release(self) -> None:
        """Leave this rank's masters on the parameters, for the next optimizer."""
        for weight, at in zip(self._weights, self._fragments, strict=True) if self._copies else ():
            vars(weight.tensor)[LEFT_MASTER] = MasterPiece(self.own_weights[at.in_shard], at.param_start)

    def tensors_by_category(self) -> dict[str, list[torch.Tensor]]:
        columnwise = [weight.columnwise for weight in self._weights if weight.columnwise is not None]
        copies = [*(weight.rowwise for weight in self._weights), *columnwise]
        held = super().tensors_by_category() | {
            "transposes": [copy.codes for copy in columnwise] + self.buffers_to_gather()[1:],
            "scales": [part for copy in copies for part in copy[1:]] + self.buffers_to_reduce(),
        }
        if self._copies:
            indices = [index for b in self._copies for index in (b.weight_of_row, b.row_of_run)]
            held |= {"masters": [self.own_weights], "tables": [self._amaxes, *indices]}
        return held

    def _runs(self, runs: slice) -> torch.Tensor:
        """Return some of this rank's masters as they are cast."""
        return self.own_weights.view(-1, BLOCK)[runs].to(self._cast_via).float()

    def _update_tensors(self) -> None:
        rowwise, *columnwise = self._copies
        for number, (weight, at) in enumerate(zip(self._weights, self.plan.placements, strict=True)):
            (rows, columns), amax = weight.shape, self._amaxes.narrow(0, number, 1)
            weight.rowwise.write(None, rowwise.scales(number, amax).view(-1, columns // BLOCK), amax)
            if not columnwise:
                weight.transpose_rowwise()
            elif weight.columnwise is not None:
                weight.transpose_codes(
                    columnwise[0].codes.narrow(0, at.offset // 2, at.numel // 2).view(rows, -1)
                )
                weight.columnwise.write(None, columnwise[0].scales(number, amax).view(-1, columns).t(), amax)

    def _init_masters(self, mesh: Mesh) -> None:
        """Collective. Start from an earlier optimizer's masters, or else rank 0's most precise values."""
        left, bands = [vars(weight.tensor).get(LEFT_MASTER) for weight in self._weights], []
        for number, (weight, piece) in enumerate(zip(self._weights, left, strict=True)):
            pairs = zip(weight.bands(), weight.unrounded_bands(), strict=True)
            bands += [Band(number, rows, weight.shape[1], read, piece) for rows, read in pairs]
            drop_initial_values(weight.tensor)
        inherits = bool(mesh.control.all_reduce_max([any(left)])[0])
        for band, values in initial_masters(bands, mesh.world, inherits, self.buffer.device):
            own = band.within(self._fragments[band.number])
            self.own_weights[own.in_shard] = values.view(-1)[own.in_param]
