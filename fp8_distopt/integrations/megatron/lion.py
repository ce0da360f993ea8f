"""Lion (arXiv:2302.06675), which Megatron's Muon offers for the parameters that are not hidden matrices."""

from collections.abc import Mapping
from typing import Any

import torch

from fp8_distopt.optim.buffers.param_table import StateSlot
from fp8_distopt.optim.rules.hyperparameters import checked_betas, checked_number
from fp8_distopt.optim.rules.rule import Tensors, UpdateRule


class Lion(UpdateRule):
    name = "lion"
    slots = (StateSlot("exp_avg"),)
    hyperparameters = ("lr", "betas", "weight_decay")
    saves_steps = False

    def read_group(self, group: Mapping[str, Any]) -> list[float]:
        grad_shares = [1 - beta for beta in checked_betas(group["betas"])]
        return [checked_number("weight_decay", group["weight_decay"]), *grad_shares]

    def formula(self, master: torch.Tensor, grad: torch.Tensor, state: Tensors, c: Tensors) -> Tensors:
        (average,), (lr, weight_decay, in_direction, in_average) = state, c
        change = grad - average
        direction = (average + in_direction * change).sign()
        return master * (1 - lr * weight_decay) - lr * direction, average + in_average * change
