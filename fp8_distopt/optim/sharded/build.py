"""What an engine's components call to set `shard_params` up."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from fp8_distopt.comm.agreement import fail_together, first_difference
from fp8_distopt.errors import ConfigError, RankMismatchError
from fp8_distopt.layout import BucketPlan
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.optim.options import Context
from fp8_distopt.optim.sharded.exports import hook_state_dicts
from fp8_distopt.optim.sharded.gather_sync import GatherSync
from fp8_distopt.optim.sharded.selection import Kept, can_shard, named_params, select
from fp8_distopt.optim.sharded.storage import ShardedFp8Storage, ShardedPlainStorage, ShardedStorage
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.torch_private import swappable_rnn_weights


def swappable_weights(context: Context, model: nn.Module | None) -> AbstractContextManager[None]:
    """In the block, the model's parameters can be swapped for sharded ones, or back."""
    may_swap = context.options.shard_params or GatherSync.instances
    return swappable_rnn_weights(model) if may_swap and model is not None else nullcontext()


def kept_by(context: Context, table: ParamTable, model: nn.Module | None) -> Kept:
    """Collective. Check the options, and return the parameters that they keep whole."""
    options, control = context.options, context.mesh.control
    if not options.shard_params:
        return Kept()
    if devices.is_xla(table.device):
        raise ConfigError(
            "shard_params gathers in the middle of forward, which would cut XLA's program at every bucket. "
            "Use shard_grads=True."
        )
    named, keywords = named_params(table, model), ("keep_for_backward", "keep_until_step")
    with fail_together(control):
        chosen = {word: frozenset(select(word, getattr(options, word), named)) for word in keywords}
    lines = [f"'{name}' in {word}" for word in keywords for name, p in named.items() if id(p) in chosen[word]]
    if difference := first_difference(control, lines):
        raise RankMismatchError(f"{difference} Keep the same weights on every rank.")
    kept = Kept(*chosen.values())
    large = (info for info in table if info.param.dim() > 1 and id(info.model_param) not in kept.until_step)
    if other := next((info for info in large if not can_shard(info.param)), None):
        warnings.warn(
            f"'{other.name}' is a {type(other.param).__name__}, which shard_params cannot gather when it is "
            "read, so such weights stay whole. For FP8 weights that can be sharded, use convert_to_fp8.",
            stacklevel=1,
        )
    return kept


def gather_sync_for(
    storages: Sequence[WeightStorage], cap_bytes: int, context: Context, model: nn.Module | None
) -> GatherSync | None:
    """Collective. Return the state machine of the sharded storages, if there are any."""
    if not (sharded := [storage for storage in storages if isinstance(storage, ShardedStorage)]):
        return None
    if model is not None:
        plain = (storage for storage in sharded if isinstance(storage, ShardedPlainStorage))
        hook_state_dicts(model, {id(info.model_param) for storage in plain for info, _ in storage.members})
    return GatherSync(sharded, cap_bytes, context)


def sharded_storage(
    plan: BucketPlan, table: ParamTable, rank: int, scales: Fp8Scales, kept: Kept
) -> ShardedStorage | None:
    """Return the bucket's storage, or None if it is to be held whole."""
    members = [table[placement.index] for placement in plan.placements]
    if kept.leaves_whole(members):
        return None
    is_fp8 = members[0].key.fp8_format is not None
    storage = (
        ShardedFp8Storage(plan, table, rank, scales) if is_fp8 else ShardedPlainStorage(plan, table, rank)
    )
    storage.is_kept_for_backward = any(id(info.model_param) in kept.for_backward for info in members)
    return storage
