"""Statistics of each parameter, read from what a step leaves behind: the squares of the gradients, the
coefficients of the update, the state and the FP8 codes. So a step does no work for them.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import NamedTuple, TypedDict, cast

import torch

from fp8_distopt.comm.agreement import all_gather_json
from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.kernels.interface import ACTIVE
from fp8_distopt.kernels.reference import codec
from fp8_distopt.kernels.reference.state import decode
from fp8_distopt.kernels.scales import scale_values
from fp8_distopt.layout import CHUNK
from fp8_distopt.optim.buffers.bucket import Bucket
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.components import Components
from fp8_distopt.optim.grads.step_state import Factor
from fp8_distopt.optim.rules.rule import Change, UpdateArgs, UpdateRule
from fp8_distopt.optim.state.sharded_state import ShardedState
from fp8_distopt.runtime import slabs


class ParamHealth(TypedDict):
    """`docs/optimizer.md` defines the values. The last three are None for a weight that is not in FP8."""

    grad_norm: float
    update_ratio: float | None
    scale: float | None
    saturated: float | None
    flushed: float | None


class Sums(NamedTuple):
    """Over one tensor-parallel shard of a parameter. All but `scale` add up over the shards."""

    grad_squares: float
    change_squares: float | None
    weight_squares: float
    saturated: float
    flushed: float
    numel: int
    scale: float | None


def _grad_squares(components: Components, scale: Factor) -> torch.Tensor:
    """Collective. Return the squared norm of each gradient, from the chunks' squares."""
    buffer, sums = components.buffer, components.buffer.chunk_squares.new_zeros(len(components.table))
    for bucket, squares in zip(buffer.buckets, buffer.squares_by_bucket, strict=True):
        for index, chunks in _chunks_of_members(bucket):
            sums[index] = squares[chunks].sum()
    components.state.mesh.shards.all_reduce(sums, "sum")
    return (sums.sqrt() * scale).square()


def measure(components: Components, grad_scale: Factor | None, has_step_grads: bool) -> dict[ParamInfo, Sums]:
    """Collective. With `has_step_grads`, the shards still hold the gradients that the last step used.

    `grad_scale` is None if there are no gradients to describe.
    """
    table, shards = components.table, components.state.mesh.shards
    grads = _grad_squares(components, 1 if grad_scale is None else grad_scale)
    if grad_scale is None:
        grads.zero_()
    sums, scales = grads.new_zeros(len(table), 4), grads.new_zeros(len(table))
    updater = components.updater
    known = [rule for rule in updater.rules if rule.can_tell_change(has_step_grads)]
    for key, buckets in updater.buckets_by_key.items():
        rule = cast(UpdateRule, key.rule)
        args = updater.args_of(rule, buckets[0].formats.arithmetic)
        changes = rule.last_changes(buckets, args) if rule in known else zip(buckets, repeat(None))
        for bucket, change in changes:
            per_chunk = torch.cat(list(_chunk_sums(bucket, change, args)))
            for index, chunks in _chunks_of_members(bucket):
                sums[index] = per_chunk[chunks].sum(0)
                if bucket.shard.local_scales is not None:
                    scales[index] = scale_values(bucket.shard.local_scales[chunks]).max()
    shards.all_reduce(sums, "sum")
    shards.all_reduce(scales, "max")
    for index in components.scales.spans:
        if (fp8 := table[index].fp8) is not None and fp8.scale.numel():
            scales[index] = scale_values(fp8.scale).max()

    rows = torch.cat([grads.unsqueeze(1), sums, scales.unsqueeze(1)], dim=1).tolist()
    found = {}
    for info in filter(lambda info: info.has_state, table.model_order):
        grad, change_squares, weight, saturated, flushed, scale = rows[info.index]
        change_squares = change_squares if info.key.rule in known else None
        scale = scale if info.key.fp8_format else None
        found[info] = Sums(grad, change_squares, weight, saturated, flushed, info.param.numel(), scale)
    return found


def _chunks_of_members(bucket: Bucket) -> Iterator[tuple[int, slice]]:
    for index, (_, placement) in bucket.members.items():
        if (fragment := bucket.plan.fragment(placement, bucket.rank)).numel:
            yield index, fragment.chunks


def _chunk_sums(bucket: Bucket, change: Change | None, args: UpdateArgs) -> Iterator[torch.Tensor]:
    """Yield [chunks, 4] for each slab: the squares of the change and of the master, and the two counts."""
    shard = bucket.shard
    for chunks in slabs.spans(len(shard.weight), shard.weight.device, CHUNK):
        master, *state = decode(shard, chunks)
        sums = master.new_zeros(len(master), 4)
        if change is not None:
            c = args.coefficients.index_select(0, shard.param_ids[chunks]).unsqueeze(2).unbind(1)
            sums[:, 0] = torch.where(c[ACTIVE] != 0, change(chunks, master, state, c), 0).square().sum(1)
        sums[:, 1] = master.square().sum(1)
        if shard.fp8_format is not None:
            codes = codec.decode(shard.weight[chunks], shard.fp8_format).abs()
            sums[:, 2] = (codes >= shard.fp8_format.max_value).sum(1)
            sums[:, 3] = ((codes == 0) & (master != 0)).sum(1)
        yield sums


def over_tensor_ranks(own: dict[ParamInfo, Sums], mesh: Mesh) -> dict[str, ParamHealth]:
    """Collective."""
    counted = [(info.name, sums) for info, sums in own.items() if info.in_norm]
    return join_shards(pair for pairs in all_gather_json(mesh.tensor.control, counted) for pair in pairs)


def join_shards(shards: Iterable[tuple[str, Iterable[object]]]) -> dict[str, ParamHealth]:
    """Add up the `Sums` of each name, which may have come through JSON."""
    by_name: dict[str, list[Sums]] = {}
    for name, values in shards:
        by_name.setdefault(name, []).append(Sums._make(values))
    return {name: _health(parts) for name, parts in by_name.items()}


def _health(parts: list[Sums]) -> ParamHealth:
    grad, change, weight, saturated, flushed, numel, scales = zip(*parts, strict=True)
    is_fp8, count = None not in scales, max(sum(numel), 1)
    ratio = None
    if None not in change:
        ratio = math.sqrt(sum(change) / sum(weight)) if sum(weight) else math.inf if sum(change) else 0.0
    return ParamHealth(
        grad_norm=math.sqrt(sum(grad)),
        update_ratio=ratio,
        scale=max(scales) if is_fp8 else None,
        saturated=sum(saturated) / count if is_fp8 else None,
        flushed=sum(flushed) / count if is_fp8 else None,
    )


def non_finite(components: Components) -> list[ParamInfo]:
    """Collective. List the parameters whose gradients were not finite when their norm was last taken."""
    is_finite = _grad_squares(components, 1).isfinite().tolist()
    return [info for info in components.table.model_order if not is_finite[info.index]]


def first_in_model(own: list[ParamInfo], state: ShardedState) -> str | None:
    """Collective. Name the first parameter that any tensor rank of any stage has listed."""
    first = (state.params.model_order.index(own[0]), own[0].name) if own else None
    _, name = min(all_gather_json(state.mesh.tensor.control, first), default=(None, None))
    return next(iter(all_gather_json(state.mesh.pipeline.control, name)), None)
