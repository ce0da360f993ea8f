"""The whole FP8 step as one would write it in torch: the step benchmark's rivals."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fp8_distopt.kernels.scales import scale_from_amax
from fp8_distopt.recipes import E4M3

MAX_GRAD_NORM = 1.0


class StockStep:
    """Its three steps share one set of buffers, so that a billion parameters fit beside ours."""

    def __init__(self, weights: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> None:
        self.masters = [weight.clone() for weight in weights]
        self._given_grads, self._grads = grads, [grad.clone() for grad in grads]
        self._adamw = torch.optim.AdamW(self.masters, fused=True)
        for master, grad in zip(self.masters, self._grads, strict=True):
            master.grad = grad
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[master] = {"step": master.new_zeros(()), **moments}
        self.codes = [torch.empty_like(weight, dtype=E4M3.dtype) for weight in weights]
        self.transposes = [codes.view(torch.uint8).t().contiguous() for codes in self.codes]
        self.scales = [weight.new_ones(()) for weight in weights]

    def restore_gradients(self) -> None:
        torch._foreach_copy_(self._grads, list(self._given_grads))

    def adamw_only(self) -> None:
        self._adamw.step()

    def eager(self) -> None:
        nn.utils.clip_grad_norm_(self.masters, MAX_GRAD_NORM)
        self._adamw.step()
        amax = torch.stack(torch._foreach_norm(self.masters, torch.inf))
        self.scales = list(scale_from_amax(amax, E4M3.max_exponent))
        for outputs in zip(self.masters, self.scales, self.codes, self.transposes, strict=True):
            _cast(*outputs)

    def compiled(self) -> None:
        clip = (MAX_GRAD_NORM / (nn.utils.get_total_norm(self._grads) + 1e-6)).clamp(max=1.0)
        for master, grad, *outputs in zip(
            self.masters, self._grads, self.scales, self.codes, self.transposes, strict=True
        ):
            self._compiled_update(
                master, grad, clip, self._adamw.state[master], self._adamw.defaults, *outputs
            )

    @cached_property
    def _compiled_update(self) -> Any:
        return torch.compile(_update, fullgraph=True, dynamic=False)


def _cast(master: torch.Tensor, scale: torch.Tensor, codes: torch.Tensor, transposed: torch.Tensor) -> None:
    codes.copy_(master / scale)
    transposed.copy_(codes.view(torch.uint8).t())


def _update(
    master: torch.Tensor,
    grad: torch.Tensor,
    clip: torch.Tensor,
    state: dict[str, torch.Tensor],
    options: dict[str, Any],
    scale: torch.Tensor,
    codes: torch.Tensor,
    transposed: torch.Tensor,
) -> None:
    """AdamW spelled out, because the compiler can fuse nothing into the fused operator."""
    lr, (beta1, beta2), grad = options["lr"], options["betas"], grad * clip
    step = state["step"].add_(1)
    exp_avg = state["exp_avg"].lerp_(grad, 1 - beta1)
    exp_avg_sq = state["exp_avg_sq"].lerp_(grad * grad, 1 - beta2)
    denominator = (exp_avg_sq / (1 - beta2**step)).sqrt() + options["eps"]
    master.mul_(1 - lr * options["weight_decay"]).sub_(lr / (1 - beta1**step) * exp_avg / denominator)
    scale.copy_(scale_from_amax(master.abs().amax(), E4M3.max_exponent))
    _cast(master, scale, codes, transposed)
