"""Writes saved state into the shards, in place, whatever layout and formats it came from.

All state enters here: from a checkpoint, a state dict or an earlier layout. Call it inside
`Engine.release_on_error()`.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch

from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.kernels import reference
from fp8_distopt.kernels.interface import Shard
from fp8_distopt.kernels.scales import scale_values
from fp8_distopt.layout import CHUNK
from fp8_distopt.optim.buffers.external_fp8 import ExternalFp8Storage
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.state import parts
from fp8_distopt.optim.state.parts import MASTER, Parts, SavedState
from fp8_distopt.optim.state.sharded_state import ShardedState
from fp8_distopt.runtime import devices

# State is converted in slabs. A conversion has about this many temporaries, which together fit one bucket.
_SLABS_PER_BUCKET = 16
_SMALLEST_SLAB = 16 * CHUNK


def needed_spans(state: ShardedState, info: ParamInfo, saved: SavedState) -> dict[str, slice]:
    """Return what `restore` will read of each part on this rank."""
    elements = state.own_elements(info) if saved.is_ordered_as(info.strides) else saved.full_range
    return saved.spans(saved.dtypes, elements)


def restore(
    state: ShardedState, saved_of: Callable[[ParamInfo], SavedState], communicates: bool = False
) -> None:
    """Collective. Slots that were not saved start at zero. Without a saved master, the weight stays as it is.

    Pass `communicates` if `saved_of` runs collectives. Errors are then not shared, which would deadlock.
    """
    state.sync_user_writes()
    table = state.params
    steps, fp8_parts = [0] * len(table), {}
    with nullcontext() if communicates else fail_together(state.control):
        for info in table.stateful:
            saved = saved_of(info)
            steps[info.index] = saved.step
            _write_own_elements(state, info, saved)
            if info.fp8 is not None:
                info.fp8.edit = None  # its step count may be the saved one by chance
            if info.fp8 is not None and saved.has(MASTER):
                same_scaling = saved.scaling == parts.describe_scaling(info.fp8)
                names = [*parts.REPLICATED, parts.FP8_CODES] if same_scaling else [parts.AMAX_HISTORY]
                fp8_parts[info, info.fp8] = saved.read(saved.spans(names, saved.full_range))
    state.steps.copy_(torch.tensor(steps))
    # One scratch tensor for all, because a collective may hold its buffer for a while after it has ended.
    largest = max((fp8.data.numel() for _, fp8 in fp8_parts if fp8.master and fp8.master.sharded), default=0)
    scratch = torch.empty(largest, dtype=torch.float32, device=table.device)
    for (info, fp8), found in fp8_parts.items():
        _cast_from_master(state, info, fp8, found.get(parts.FP8_SCALE), scratch)
        if (codes := found.get(parts.FP8_CODES)) is not None:
            fp8.data.view(-1).copy_(codes)
        state.scales.restore_history(info.index, found.get(parts.AMAX_HISTORY))
    for bucket in state.buffer.buckets:
        state.param_sync.schedule_gather(bucket)
    state.param_sync.wait_for_all()
    devices.mark_step(table.device)
    torch.autograd.graph.increment_version([info.param for info in table.stateful])


def restore_own_elements(state: ShardedState, parts_of: Callable[[torch.Tensor], Parts], step: int) -> None:
    """Collective. Load parts with only this rank's elements, and replicated ones. Other state is kept."""

    def saved_of(info: ParamInfo) -> SavedState:
        given = parts_of(info.param)
        kept = {name for q in parts.state_keys(info)[1:] if q not in given for name in parts.part_names(q)}
        own = {name: piece.get().clone() for name, piece in state.own_pieces(info).items() if name in kept}
        return SavedState.of(own | given, state.own_elements(info).start, **parts.saved_fields(info, step))

    restore(state, saved_of)


def _slab_size(state: ShardedState, info: ParamInfo) -> int:
    numel = state.buffer.locate(info.index)[0].plan.numel
    return max(numel // _SLABS_PER_BUCKET // CHUNK * CHUNK, _SMALLEST_SLAB)


def _write_own_elements(state: ShardedState, info: ParamInfo, saved: SavedState) -> None:
    (bucket, fragment), state_keys = state.buffer.locate(info.index), parts.state_keys(info)
    if fragment.numel and not saved.is_ordered_as(info.strides):
        saved = _reordered(saved, info)
    names = [name for state_key in state_keys for name in parts.part_names(state_key)]
    for slab in fragment.split(_slab_size(state, info)):
        found = saved.read(saved.spans(names, slab.in_param))
        found = {name: part.to(state.params.device) for name, part in found.items()}
        _write_chunks(bucket.shard, state_keys, slab.chunks, parts.in_chunks(found))


def _reordered(saved: SavedState, info: ParamInfo) -> SavedState:
    """Decode and reorder state that was saved with other strides. Its scales depend on the memory order."""
    flat = {}
    for state_key in filter(saved.has, parts.state_keys(info)):
        values = saved.whole(state_key)
        flat[state_key] = values.new_empty(values.numel())
        info.view(flat[state_key]).copy_(values)
    return SavedState.of(flat, shape=saved.shape, strides=info.strides, step=saved.step, scaling=None)


def _write_chunks(shard: Shard, state_keys: list[str], chunks: slice, found: Parts) -> None:
    stored = parts.stored_parts(shard, state_keys, chunks)
    for state_key, fmt in zip(state_keys, (shard.formats.master, *shard.formats.state), strict=True):
        names = parts.part_names(state_key)
        ours, theirs = ({name: side[name] for name in names if name in side} for side in (stored, found))
        if not theirs:
            if state_key != MASTER:
                ours[state_key].zero_()
            continue
        if {n: part.dtype for n, part in ours.items()} != {n: part.dtype for n, part in theirs.items()}:
            theirs = parts.encode(state_key, parts.decode(state_key, theirs), fmt)
        for name, target in ours.items():
            target.copy_(theirs[name])
        if state_key == MASTER and shard.formats.has_16_bit_copy:
            shard.weight[chunks] = ours[MASTER]


def _cast_from_master(
    state: ShardedState, info: ParamInfo, fp8: Fp8Storage, scale: torch.Tensor | None, scratch: torch.Tensor
) -> None:
    """Collective. Set an FP8 weight's codes and scale. The gather that follows refreshes its transpose."""
    assert fp8.master is not None
    values = fp8.master.read()
    if fp8.master.sharded:
        values = state.gather(values, fp8.master.span, fp8.data.numel(), scratch)
    if isinstance(fp8, ExternalFp8Storage) and scale is not None:  # its own history has this amax already
        return fp8.cast_with(values.view(fp8.data.shape), scale)
    fp8.cast_from(values.view(fp8.data.shape))
    # A delayed scale, or one that a write from outside has set, is not what the master alone would give.
    if scale is None or torch.equal(scale := scale.to(values.device).view(fp8.scale.shape), fp8.scale):
        return
    fp8.scale.copy_(scale)
    flats = fp8.data.view(-1), values, fp8.element_scales(scale_values(scale))
    slab = _slab_size(state, info)
    for codes, master, scales in zip(*(flat.split(slab) for flat in flats), strict=True):
        codes.copy_(reference.encode(master / scales, fp8.recipe.weight))
