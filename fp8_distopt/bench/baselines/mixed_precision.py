"""The baseline of `convergence`: torch's own optimizers on FP32 masters, under BF16 weights."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fp8_distopt.pretrain.gpt.config import TrainConfig
from fp8_distopt.pretrain.gpt.model import GPT
from fp8_distopt.pretrain.gpt.trainer import param_groups
from fp8_distopt.pretrain.ranks import mean_over_ranks
from fp8_distopt.runtime import devices


class EmulatedBf16Matmuls(TorchFunctionMode):
    """Computes BF16 products as BF16 units do: summed in FP32, and rounded once.

    On a CPU without such units, that is many times as fast as torch's own BF16 kernels.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in (torch.Tensor.matmul, torch.addmm) and args[0].dtype == torch.bfloat16:
            return func(*(arg.float() for arg in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


class MixedPrecisionOptimizer:
    """torch's AdamW and Muon on the trainer's groups. Weights that other runs hold in FP8 are in BF16."""

    no_sync = nullcontext

    def __init__(self, config: TrainConfig, model: GPT) -> None:
        self._params, self._max_norm = list(model.parameters()), config.max_grad_norm or torch.inf
        self._masters = [param.detach().to(torch.float32, copy=True) for param in self._params]
        linear = {id(module.weight) for module in model.blocks.modules() if isinstance(module, nn.Linear)}
        self._dtypes = [torch.bfloat16 if id(param) in linear else param.dtype for param in self._params]

        # torch's Muon cannot split a fused weight, so it gets each part as a view of the master.
        groups = param_groups(config, model)
        splits = {id(param): group.get("split", 1) for group in groups for param in group["params"]}
        self._parts = {
            id(param): master.chunk(splits[id(param)])
            for param, master in zip(self._params, self._masters, strict=True)
        }
        for group in groups:
            group["params"] = [part for param in group["params"] for part in self._parts[id(param)]]
        adamw, muon = (
            [g for g in groups if g.get("algorithm", "adamw") == name] for name in ("adamw", "muon")
        )
        self._adamw = torch.optim.AdamW(adamw, weight_decay=config.weight_decay, fused=True)
        self._muon = torch.optim.Muon(muon, weight_decay=config.weight_decay) if muon else None
        self.param_groups, self.zero_grad = groups, model.zero_grad
        self._cast_weights()

    def step(self) -> None:
        flat = torch.cat([param.grad.float().view(-1) for param in self._params if param.grad is not None])
        parts = [part for parts in self._parts.values() for part in parts]
        for part, grad in zip(parts, mean_over_ranks(flat).split([p.numel() for p in parts]), strict=True):
            part.grad = grad.view_as(part)
        nn.utils.clip_grad_norm_(parts, self._max_norm)
        self._adamw.step()
        if self._muon is not None:
            with nullcontext() if devices.multiplies_bf16_quickly(flat.device) else EmulatedBf16Matmuls():
                self._muon.step()
        self._cast_weights()

    @torch.no_grad()
    def _cast_weights(self) -> None:
        for param, master, dtype in zip(self._params, self._masters, self._dtypes, strict=True):
            param.copy_(master.to(dtype))
