"""The convergence benchmark's baseline: BF16 weights under torch's own FP32 AdamW."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import nn

from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.gpt.model import GPT
from fp8_distopt.pretrain.gpt.trainer import decay_groups
from fp8_distopt.pretrain.ranks import mean_over_ranks


class MixedPrecisionAdamW:
    """Rounds to BF16 the weights that the other runs hold in FP8. All else has the same dtype as there."""

    no_sync = nullcontext

    def __init__(self, config: TrainConfig, model: GPT) -> None:
        self._params, self._max_norm = list(model.parameters()), config.max_grad_norm or torch.inf
        self._masters = [param.detach().to(torch.float32, copy=True) for param in self._params]
        linear = {id(module.weight) for module in model.blocks.modules() if isinstance(module, nn.Linear)}
        self._dtypes = [torch.bfloat16 if id(param) in linear else param.dtype for param in self._params]
        betas, groups = (config.beta1, config.beta2), decay_groups(self._masters)
        self._adamw = torch.optim.AdamW(groups, betas=betas, weight_decay=config.weight_decay, fused=True)
        self.param_groups, self.zero_grad = self._adamw.param_groups, model.zero_grad
        self._cast_weights()

    def step(self) -> None:
        flat = torch.cat([param.grad.float().view(-1) for param in self._params if param.grad is not None])
        grads = mean_over_ranks(flat).split([master.numel() for master in self._masters])
        for master, grad in zip(self._masters, grads, strict=True):
            master.grad = grad.view_as(master)
        nn.utils.clip_grad_norm_(self._masters, self._max_norm)
        self._adamw.step()
        self._cast_weights()

    @torch.no_grad()
    def _cast_weights(self) -> None:
        for param, master, dtype in zip(self._params, self._masters, self._dtypes, strict=True):
            param.copy_(master.to(dtype))
