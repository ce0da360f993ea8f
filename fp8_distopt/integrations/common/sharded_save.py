"""The state dict that the `Trainer` saves under `shard_params`, without a whole copy on every rank."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from fp8_distopt.optim.sharded.param import is_sharded


def state_dict_to_save(model: nn.Module, writes: bool) -> dict[str, Any]:
    """Collective. Gather the weights one by one into host memory. Only a rank that `writes` keeps them."""
    state = model.state_dict(keep_vars=True)  # the parameters themselves, so it gathers nothing
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        return _on_host(state, keep=writes)
    adapters, embeddings = model.peft_config, _embedding_ids(model)

    def may_be_saved(name: str, value: Any) -> bool:
        is_frozen = isinstance(value, torch.Tensor) and is_sharded(value) and not value.requires_grad
        return not is_frozen or id(value) in embeddings or any(part in adapters for part in name.split("."))

    state = _on_host({name: value for name, value in state.items() if may_be_saved(name, value)}, keep=True)
    for adapter in () if writes else adapters:  # the writer is about to make these reads of the model
        peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    return state


def _embedding_ids(model: Any) -> set[int]:
    """PEFT saves the embeddings with an adapter if they were resized or adapted."""
    getters = (getattr(model, f"get_{side}_embeddings", lambda: None) for side in ("input", "output"))
    return {id(param) for get in getters if (layer := get()) is not None for param in layer.parameters()}


def _on_host(state: dict[str, Any], keep: bool) -> dict[str, Any]:
    copies: dict[int, Any] = {}  # by id, so that tied weights stay tied
    for value in state.values():
        if isinstance(value, torch.Tensor) and id(value) not in copies:
            copy = value.detach().to("cpu", copy=True)
            copies[id(value)] = copy if keep else None
    return {name: copies.get(id(value), value) for name, value in state.items()} if keep else {}
