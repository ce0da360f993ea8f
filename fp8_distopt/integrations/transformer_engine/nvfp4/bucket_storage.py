"""The weight storage of a bucket of NVFP4 weights.

The update kernel sees a shard of FP32 weights, which are the masters. Each rank then measures its part of
every block, a MAX all-reduce completes the blocks that shards cut through, and each rank casts its shard.
Only the codes are gathered, since every rank computes all scales from the same amaxes.

A *run* is 16 consecutive elements of a row. It lies in one weight, one shard and one rowwise block.
"""

from collections.abc import Sequence
from typing import cast

import torch

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.transport import Collectives, LocalTransport
from fp8_distopt.comm.unequal import all_gather
from fp8_distopt.comm.user_buffers import Allocator
from fp8_distopt.integrations.transformer_engine.initial_values import LEFT_MASTER, drop_initial_values
from fp8_distopt.integrations.transformer_engine.nvfp4 import codec
from fp8_distopt.integrations.transformer_engine.nvfp4.codec import BLOCK
from fp8_distopt.integrations.transformer_engine.nvfp4.tensor import Nvfp4Weight
from fp8_distopt.kernels.interface import Kernels, Shard
from fp8_distopt.layout import BucketPlan, Fragment
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.runtime import allocation

_NO_MASTER = torch.iinfo(torch.int32).min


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
        self.amaxes = allocation.zeros(sum(self.counts), width, dtype=torch.float32, device=device)
        self.weight_of_row = torch.arange(len(self.counts), device=device).repeat_interleave(
            torch.tensor(self.counts, device=device), output_size=len(self.amaxes)
        )
        self.row_of_run = torch.full((len(self.own_codes),), len(self.amaxes) - 1, device=device)
        first = 0
        for (_, columns), at, count in zip(shapes, fragments, self.counts, strict=False):
            runs, across = torch.arange(at.numel // BLOCK, device=device), columns // BLOCK
            runs += at.param_start // BLOCK
            target = self.row_of_run.narrow(0, at.shard_start // BLOCK, len(runs))
            target.copy_(first + runs // (across * height) * across + runs % across)
            first += count

    def measure(self, magnitudes: torch.Tensor, shards: Collectives) -> None:
        """Collective. Set `amaxes` from the runs of this rank's shard."""
        sizes = magnitudes.amax(dim=1, keepdim=True) if self.amaxes.shape[1] == 1 else magnitudes
        self.amaxes.zero_().scatter_reduce_(0, self.row_of_run.unsqueeze(1).expand_as(sizes), sizes, "amax")
        shards.all_reduce(self.amaxes.view(torch.int32), "max")  # as integers, so that NaN is the largest

    def for_rows(self, of_weights: torch.Tensor) -> torch.Tensor:
        return of_weights.index_select(0, self.weight_of_row).unsqueeze(1)

    def for_runs(self, of_rows: torch.Tensor) -> torch.Tensor:
        return of_rows.index_select(0, self.row_of_run)

    def scales(self, weight_amaxes: torch.Tensor) -> torch.Tensor:
        return codec.block_scales(self.amaxes, self.for_rows(weight_amaxes))

    def encode(self, runs: torch.Tensor, scales: torch.Tensor, weight_amaxes: torch.Tensor) -> torch.Tensor:
        return codec.encode(runs * self.for_runs(codec.multipliers(scales, self.for_rows(weight_amaxes))))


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

    def pack(self, mesh: Mesh) -> torch.Tensor:
        self._shards = mesh.shards
        for weight, (_, placement) in zip(self._weights, self.members, strict=True):
            weight.move_codes(self.buffer.narrow(0, placement.offset // 2, placement.numel // 2))
            weight.broadcast(mesh.world)
        if self.key.formats is None:
            return self.buffer
        masters = self._initial_masters(mesh)
        self.own_weights.copy_(masters[self.plan.shard(self.rank)])
        self.sync_user_writes()  # they are stale if a load has come since
        self.before_gather()
        for codes in self.buffers_to_gather():
            all_gather(mesh.shards, codes, self.plan.sizes_in(len(codes))).wait()
        self._update_tensors()
        return masters

    def init_masters(self, shard: Shard, values: torch.Tensor) -> None:
        """`pack` has set them."""

    def sync_user_writes(self) -> None:
        """Replace each master that no longer rounds to its code by the weight's value, on the device."""
        for weight, (info, _) in zip(self._weights, self.members, strict=True):
            info.require_unchanged()
            weight.copy_from_tensor()
        blocks, masters = self._copies[0], self.own_weights.view(-1, BLOCK)
        scales = [weight.block_scales.reshape(-1) for weight in self._weights]
        scale = torch.cat([*scales, self.buffer.new_zeros(1)]).unsqueeze(1)
        amaxes = torch.cat([*(w.rowwise.amax.view(1) for w in self._weights), masters.new_zeros(1)])
        codes, expected = codec.unpack(blocks.own_codes), blocks.encode(self._runs(), scale, amaxes)
        is_zero = codec.is_zero(codes)
        differs = (codes != expected) & ~(is_zero & codec.is_zero(expected))
        # Where most got new values, as in a load, the rest fit by chance.
        owners = blocks.for_runs(blocks.weight_of_row)
        majority = owners.new_zeros(len(amaxes)).index_add_(
            0, owners, (differs & ~is_zero).sum(1) * 2 - BLOCK
        )
        differs |= (majority > 0).index_select(0, owners).unsqueeze(1)
        values = codec.decode(codes).mul_(blocks.for_runs(codec.units(scale, blocks.for_rows(amaxes))))
        torch.where(differs, values, masters, out=masters)

    def before_save(self) -> None:
        self.sync_user_writes()

    def before_gather(self) -> None:
        """Collective. Cast this rank's masters."""
        masters, rowwise = self._runs(), self._copies[0]
        for blocks in self._copies:
            blocks.measure(masters.abs(), self._shards)
        self._amaxes.zero_().scatter_reduce_(0, rowwise.weight_of_row, rowwise.amaxes.view(-1), "amax")
        for blocks in self._copies:
            blocks.own_codes.copy_(
                codec.pack(blocks.encode(masters, blocks.scales(self._amaxes), self._amaxes))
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
            vars(weight.tensor)[LEFT_MASTER] = at.in_param, self.own_weights[at.in_shard]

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

    def _runs(self) -> torch.Tensor:
        """Return this rank's masters as they are cast."""
        return self.own_weights.view(-1, BLOCK).to(self._cast_via).float()

    def _update_tensors(self) -> None:
        rowwise, *columnwise = (blocks.scales(self._amaxes).split(blocks.counts) for blocks in self._copies)
        for number, (weight, at) in enumerate(zip(self._weights, self.plan.placements, strict=True)):
            (rows, columns), amax = weight.shape, self._amaxes.narrow(0, number, 1)
            weight.rowwise.write(None, rowwise[number].view(-1, columns // BLOCK), amax)
            if not columnwise:
                weight.transpose_rowwise()
            elif weight.columnwise is not None:
                codes = self._copies[1].codes.narrow(0, at.offset // 2, at.numel // 2).view(rows, -1)
                weight.columnwise.write(
                    codec.transpose(codes), columnwise[0][number].view(-1, columns).t(), amax
                )

    def _initial_masters(self, mesh: Mesh) -> torch.Tensor:
        """Collective. Return an earlier optimizer's masters, or else rank 0's most precise values."""
        masters = allocation.zeros(self.plan.numel, dtype=torch.float32, device=self.buffer.device)
        left = [vars(weight.tensor).get(LEFT_MASTER) for weight in self._weights]
        for weight, (info, placement) in zip(self._weights, self.members, strict=True):
            info.view(masters[placement.span]).copy_(weight.unrounded_values())
            drop_initial_values(weight.tensor)
        mesh.world.broadcast(masters)
        if mesh.control.all_reduce_max([any(left)])[0]:
            bits = torch.full_like(masters, _NO_MASTER, dtype=torch.int32)
            for piece, placement in zip(left, self.plan.placements, strict=True):
                if piece is not None:
                    bits[placement.span][piece[0]] = piece[1].view(torch.int32)
            mesh.world.all_reduce(bits, "max")
            torch.where(bits == _NO_MASTER, masters, bits.view(torch.float32), out=masters)
        return masters
