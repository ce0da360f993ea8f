"""An FP8 weight's scale and amax history in a state dict.

Each tensor-parallel rank has its own. torch.distributed.checkpoint keeps one rank's copy of a plain tensor,
so their keys then end in a *suffix* that names the rank and its region. So does a key for the edit checksums.
"""

from collections.abc import Mapping
from typing import Any

import torch

from fp8_distopt.comm.agreement import all_gather_json
from fp8_distopt.fp8.saved_edits import edit_checksums
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.state.parts import AMAX_HISTORY, FP8_SCALE, REPLICATED, Parts, on_host
from fp8_distopt.optim.state.regions import Region
from fp8_distopt.optim.state.sharded_state import ShardedState

_EDIT = "fp8_edit"


def key_suffix(state: ShardedState, info: ParamInfo) -> str:
    tensor = state.mesh.tensor
    return f"@{tensor.rank} of {tensor.size} {Region.of(info.part)}" if tensor.size > 1 else ""


def loadable_keys(suffix: str) -> list[str]:
    return [*(name + suffix for name in (*REPLICATED, _EDIT)), AMAX_HISTORY] if suffix else list(REPLICATED)


def own_entries(state: ShardedState, info: ParamInfo) -> Parts:
    found, suffix = state.replicated_parts(info) if info.has_state else {}, key_suffix(state, info)
    if found and suffix:
        found[_EDIT] = torch.tensor(edit_checksums(info.fp8, info.param.dtype), device="cpu")
    return {name + suffix: part for name, part in on_host(found).items()}


def all_entries(state: ShardedState, info: ParamInfo) -> Parts:
    """Collective. Return those of all tensor ranks, but no block scales, which follow from the master."""
    own = own_entries(state, info)
    if state.mesh.tensor.size == 1 or info.fp8 is None:
        return own
    if info.fp8.recipe.weight_block is not None:
        del own[FP8_SCALE + key_suffix(state, info)]
    gathered = all_gather_json(state.mesh.tensor.control, {key: part.tolist() for key, part in own.items()})
    return {
        key: torch.tensor(values, dtype=torch.int64 if key.startswith(_EDIT) else torch.float32, device="cpu")
        for entries in gathered
        for key, values in entries.items()
    }


def choose_parts(entries: Mapping[str, Any], suffix: str) -> Parts:
    """Return this rank's parts. A scale fits only its own region, but the largest amaxes fit any."""
    given = {key: part for key, part in entries.items() if isinstance(part, torch.Tensor)}
    found = {
        name: part for name in REPLICATED if (part := given.get(name + suffix)) is not None and part.numel()
    }
    histories = [part for key, part in given.items() if key.startswith(AMAX_HISTORY) and part.numel()]
    if histories and AMAX_HISTORY not in found:
        found[AMAX_HISTORY] = torch.stack(histories).amax(0)
    return found


def choose_edit(entries: Mapping[str, Any], suffix: str, otherwise: tuple[int, int]) -> tuple[int, int]:
    if not suffix:
        return otherwise
    edit = entries.get(_EDIT + suffix)
    return (int(edit[0]), int(edit[1])) if isinstance(edit, torch.Tensor) and edit.numel() else (0, 0)
