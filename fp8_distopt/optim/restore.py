"""Writing saved state into the shards, in place, whatever layout and formats it came from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.kernels import reference
from fp8_distopt.kernels.interface import Shard
from fp8_distopt.kernels.scales import scale_values
from fp8_distopt.layout import CHUNK, BucketPlan
from fp8_distopt.optim import parts
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.engine import Engine
from fp8_distopt.optim.parts import QUANTITIES, Parts, Saved
from fp8_distopt.optim.state import join
from fp8_distopt.runtime import devices

# A conversion has about this many temporaries alive, which together should not pass one bucket.
_SLABS_PER_BUCKET = 16
_SMALLEST_SLAB = 16 * CHUNK
_SHARDED = [name for names in QUANTITIES.values() for name in names]


def needs(engine: Engine, entry: Entry, saved: Saved) -> dict[str, slice]:
    """What `restore` will read on this rank."""
    _, fragment = engine.held.home_of(entry.index)
    elements = fragment.in_param if saved.is_ordered_as(entry.strides) else saved.everything
    return saved.spans(saved.dtypes, elements)


@contextmanager
def overwriting(engine: Engine) -> Iterator[None]:
    """A failure in here leaves a mix of old and new state, which must not train on."""
    try:
        yield
    except BaseException:
        engine.release("its state was only partly written when an error came")
        raise


def restore(engine: Engine, saved_of: Callable[[Entry], Saved], communicates: bool = False) -> None:
    """Collective. Missing moments start at zero. Without a master, the weight stays as it is.

    If `saved_of` communicates, a rank that fails cannot tell the others, who are waiting for it in there.
    """
    engine.settle_weights()
    steps, fp8_extras = [0] * len(engine.entries), {}
    with nullcontext() if communicates else fail_together(engine.mesh.control):
        for entry in engine.trained:
            saved = saved_of(entry)
            steps[entry.index] = saved.step
            _write_own_share(engine, entry, saved)
            if entry.fp8 is not None and saved.has("master"):
                fp8_extras[entry, entry.fp8] = _read_fp8_extras(entry, saved)
    engine.held.steps.copy_(torch.tensor(steps))
    # One for all, because a collective may hold on to its buffer for a while after it has ended.
    largest = max((fp8.data.numel() for _, fp8 in fp8_extras if fp8.master and fp8.master.sharded), default=0)
    scratch = torch.empty(largest, dtype=torch.float32, device=engine.device)
    for (entry, fp8), extras in fp8_extras.items():
        _cast_anew(engine, entry, fp8, extras.get(parts.FP8_SCALE), scratch)
        engine.held.scales.restore_history(entry.index, extras.get(parts.AMAX_HISTORY))
    for bucket in engine.buckets:
        engine.params.start(bucket)
    engine.params.wait_for_all()
    devices.run_traced(engine.device)
    torch.autograd.graph.increment_version([entry.param for entry in engine.trained])


def _slab(plan: BucketPlan) -> int:
    return max(plan.numel // _SLABS_PER_BUCKET // CHUNK * CHUNK, _SMALLEST_SLAB)


def _write_own_share(engine: Engine, entry: Entry, saved: Saved) -> None:
    bucket, fragment = engine.held.home_of(entry.index)
    if fragment.numel and not saved.is_ordered_as(entry.strides):
        saved = _reordered(saved, entry)
    for slab in fragment.split(_slab(bucket.plan)):
        found = saved.read(saved.spans(_SHARDED, slab.in_param))
        found = {name: part.to(engine.device) for name, part in found.items()}
        _write_chunks(bucket.shard, slab.chunks, parts.in_chunks(found))


def _reordered(saved: Saved, entry: Entry) -> Saved:
    """Chunks are runs in memory, so another order of the elements means other scales."""
    flat = {}
    for quantity in filter(saved.has, QUANTITIES):
        values = saved.whole(quantity)
        flat[quantity] = values.new_empty(values.numel())
        entry.view(flat[quantity]).copy_(values)
    return Saved.of(flat, shape=saved.shape, strides=entry.strides, step=saved.step, scaling=None)


def _write_chunks(shard: Shard, chunks: slice, found: Parts) -> None:
    stored = parts.stored_parts(shard, chunks)
    for quantity, names in QUANTITIES.items():
        ours, theirs = ({name: side[name] for name in names if name in side} for side in (stored, found))
        if not theirs:
            if quantity != "master":
                ours[quantity].zero_()
            continue
        if _dtypes(ours) != _dtypes(theirs):
            theirs = parts.encode(quantity, parts.decode(quantity, theirs), ours)
        for name, target in ours.items():
            target.copy_(theirs[name])
        if "master" in ours and shard.weight.itemsize == 2:
            shard.weight[chunks] = ours["master"]


def _dtypes(found: Parts) -> dict[str, torch.dtype]:
    return {name: part.dtype for name, part in found.items()}


def _read_fp8_extras(entry: Entry, saved: Saved) -> Parts:
    same_scaling = saved.scaling == parts.describe_scaling(entry.recipe)
    return saved.read(
        saved.spans(parts.REPLICATED if same_scaling else [parts.AMAX_HISTORY], saved.everything)
    )


def _cast_anew(
    engine: Engine, entry: Entry, fp8: Fp8Storage, scale: torch.Tensor | None, scratch: torch.Tensor
) -> None:
    """Collective. The gather that follows refreshes the transpose."""
    assert fp8.master is not None
    values = fp8.master.read()
    if fp8.master.sharded:
        values = join(engine.mesh.shards, values, fp8.master.span, fp8.data.numel(), scratch)
    if entry.foreign is not None and scale is not None:  # the library's history has this amax already
        return entry.foreign.cast_with(values.view(fp8.data.shape), scale)
    fp8.cast_from(values.view(fp8.data.shape))
    # A delayed scale, or one that a write from outside has set, is not what the master alone would give.
    if scale is None or torch.equal(scale := scale.to(engine.device).view(fp8.scale.shape), fp8.scale):
        return
    fp8.scale.copy_(scale)
    flats = (fp8.data.view(-1), values, fp8.element_scales(scale_values(scale)))
    slab = _slab(engine.held.home_of(entry.index)[0].plan)
    for codes, master, scales in zip(*(flat.split(slab) for flat in flats), strict=True):
        codes.copy_(reference.encode(master / scales, fp8.recipe.weight))
