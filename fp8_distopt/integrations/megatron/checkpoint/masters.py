"""Masters that Megatron's optimizer saved: checking them against the weights, and joining remainders."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from megatron.core.fp8_utils import is_float8tensor

from fp8_distopt.errors import ConfigError
from fp8_distopt.integrations.megatron.checkpoint.sections import START_AFRESH, Entry, Group, misfit
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.optim.state.parts import MASTER, Parts
from fp8_distopt.runtime.bits import bitcast

# How far a weight may be from its master, relative to their norm. Unrelated tensors are at 1 or more.
_ROUNDING, _QUANTIZATION = 2.0**-6, 0.6
_SMALLEST_FP8 = 2.0**-9  # delayed scaling quantizes a loaded weight with a scale of 1

MasterOf = Callable[[Entry], torch.Tensor]


def fingerprints(entries: Iterable[Entry]) -> dict[str, int]:
    """Return a number for each weight that changes when the model is loaded. Call `before_save` first."""
    return {e.name: int(bitcast(_weight(e).contiguous(), torch.int32).sum()) for e in entries}


def require_near_weights(
    entries: Iterable[Entry], master_of: MasterOf, groups: Sequence[Group], by_position: bool
) -> None:
    """Raise unless each master resembles the weight that the model has loaded.

    State that was saved by position has nothing else that tells two parameters of one size apart. A weight
    may be one step behind its master, if it was saved before its gather.
    """
    one_step = 1.5 * max(float(group.get("max_lr") or group["lr"]) for group in groups)
    for entry in entries:
        if (master := master_of(entry)).dtype == torch.int16 or not len(master):
            continue
        weight = _weight(entry)
        master = master.to(weight.device)
        is_rounded = by_position and not entry.shard.is_quantized  # otherwise it may have been saved from FP8
        relative, absolute = (
            (_ROUNDING, one_step) if is_rounded else (_QUANTIZATION, one_step + _SMALLEST_FP8)
        )
        if (master - weight).norm() > relative * max(weight.norm(), master.norm()) + absolute * len(
            master
        ) ** 0.5:
            raise _not_its_master(entry, by_position)


def _not_its_master(entry: Entry, by_position: bool) -> ConfigError:
    if by_position:
        return misfit(
            f"the master in the place of '{entry.name}' is not that weight, as when the layer spec orders "
            "its parameters differently, or when the optimizer is loaded before the model"
        )
    return ConfigError(
        f"The saved master of '{entry.name}' is not the weight that was loaded. Before megatron-core 0.20, "
        "Megatron's optimizer shifts its state in a fully reshardable save if its buckets are padded. Load a "
        "checkpoint that was saved without --dist-ckpt-optim-fully-reshardable (in Bridge, "
        f"checkpoint.dist_ckpt_optim_fully_reshardable), or {START_AFRESH}."
    )


def with_remainders(chain: ChainedOptimizer, entries: Sequence[Entry], master_of: MasterOf) -> set[str]:
    """Collective. Name the parameters whose saved "master" holds only the remainders of BF16 weights.

    Some of Megatron's formats save those int16 values as FP32. No real model has only such whole numbers.
    """
    names: set[str] = set()
    for is_fp8 in (False, True):  # the saved run may have had full masters for just its FP8 parameters
        alike = [e for e in entries if e.param.dtype == torch.bfloat16 and is_float8tensor(e.param) == is_fp8]
        largest = max(chain.gather_objects(_largest_if_whole(map(master_of, alike))))
        if largest == 0 or 2**8 < largest <= 2**15:
            names.update(entry.name for entry in alike if entry.shard.numel)
    return names


def _largest_if_whole(tensors: Iterable[torch.Tensor]) -> float:
    largest = 0.0
    for tensor in filter(len, tensors):
        if not torch.equal(tensor, tensor.round()):
            return math.inf
        largest = max(largest, float(tensor.float().abs().max()))
    return largest


def require_high_bits(entry: Entry) -> None:
    if entry.param.dtype != torch.bfloat16 or is_float8tensor(entry.param):
        raise misfit(
            f"it has only the low 16 bits of the master of '{entry.name}', which need a BF16 weight. Keep "
            "that run's --bf16 and --fp8-param-gather (in Bridge, its mixed_precision)"
        )


def master_parts(entry: Entry, master: torch.Tensor) -> Parts:
    """An int16 tensor holds remainders, whose high bits are the weight that the model has loaded."""
    if master.dtype != torch.int16:
        return {MASTER: master}
    return {"weight": _weight(entry).bfloat16(), "remainder": master}


def _weight(entry: Entry) -> torch.Tensor:
    """Return this rank's elements of a loaded weight. Each write to a weight has reached its master."""
    return entry.shard.values()[MASTER].float()
