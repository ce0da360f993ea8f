"""Apex's state dict format 2, to and from the whole state in AdamW's format."""

from collections.abc import Mapping
from typing import Any

import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.buffers.param_table import Groups, ParamTable
from fp8_distopt.optim.rules.adamw import AdamW
from fp8_distopt.optim.state import state_dicts
from fp8_distopt.optim.state.records import OWN_KEY
from fp8_distopt.optim.state.sharded_state import ShardedState

FORMAT = 2
_STATE_KEYS = {"param": "master", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}
_NOT_APEX = {"precision", *AdamW.fixed_options}


def require_format(number: object) -> None:
    if number == 1:
        raise ConfigError(
            "Apex's state dict format 1 is not supported: it holds each rank's pickled buckets. To convert "
            "one, load it with Apex's own class, on the ranks and with the options that saved it, and save "
            "what state_dict(state_dict_format=2) returns."
        )
    if number != FORMAT:
        raise ConfigError(f"State dict format {number!r} is unknown. Use format {FORMAT}.")


def write(sharded: ShardedState, groups: Groups) -> dict[str, Any]:
    """Collective. Gather the state in format 2."""
    whole = state_dicts.full_state_dict(sharded, groups)
    state: dict[Any, Any] = {"step": int(sharded.steps.max())}
    for info in sharded.params:
        if (record := whole["state"].pop(info.index, None)) is None:  # Apex lists frozen parameters too
            quantized = info.fp8 or info.external
            values = info.param.detach() if quantized is None else quantized.dequantize(torch.float32)
            values = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
            record = {"master": values.cpu()}
            record |= {name: torch.zeros_like(record["master"]) for name in ("exp_avg", "exp_avg_sq")}
        state[info.index] = {theirs: record[ours].contiguous() for theirs, ours in _STATE_KEYS.items()}
    saved_groups = [
        {key: value for key, value in group.items() if key not in _NOT_APEX} | {"lr": float(group["lr"])}
        for group in whole["param_groups"]
    ]
    # FP8 scales and amax histories, under a key that Apex ignores.
    own = {OWN_KEY: whole[OWN_KEY]} if whole[OWN_KEY]["fp8"] else {}
    return {"state": state, "param_groups": saved_groups, "format": FORMAT, **own}


def read(params: ParamTable, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Translate format 2 to what `full_state_dict()` returns, without copying tensors."""
    state = saved.get("state") if isinstance(saved, Mapping) else None
    if isinstance(state, Mapping) and OWN_KEY in saved and "format" not in saved:  # from full_state_dict()
        return dict(saved)
    if isinstance(saved, Mapping):
        pickled = "gathered_states" in saved or "buckets" in saved or "buckets" in (state or ())
        require_format(saved.get("format", 1 if pickled else FORMAT))
    if not isinstance(state, Mapping) or "step" not in state or "param_groups" not in saved:
        raise ConfigError(
            "This is not Apex's format 2: it lacks 'param_groups', or 'step' under 'state'. "
            "Pass what a DistributedFusedAdam's state_dict() returned."
        )
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    records = {}
    for key, info in zip(keys, params, strict=False):  # the loader compares the counts
        if missing := [name for name in _STATE_KEYS if name not in state.get(key, ())]:
            raise ConfigError(f"The state of '{info.name}' has no {missing[0]!r}. Load a whole state dict.")
        # A frozen parameter needs state only if it was once trained.
        if info.has_state or info.param.requires_grad or state[key]["exp_avg_sq"].any():
            records[key] = {ours: state[key][theirs] for theirs, ours in _STATE_KEYS.items()}
            records[key]["step"] = state["step"]
    own = saved.get(OWN_KEY, {"format": state_dicts.FORMAT})
    return {"state": records, "param_groups": saved["param_groups"], OWN_KEY: own}
