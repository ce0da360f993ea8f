"""The deterministic models and data of the distributed benchmarks, and their reference results."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import nn

from fp8_distopt.errors import DistOptError
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.data import VOCAB_SIZE
from fp8_distopt.pretrain.gpt.model import next_token_loss
from fp8_distopt.pretrain.gpt.trainer import build_model

MAX_GRAD_NORM = 1.0
WEIGHT_DECAY = 0.01
STEPS = 5  # that are checked against the reference
_MOST_LAYERS = 128  # the rounding errors of a longer chain of FP8 layers would hide its training
History = Sequence[tuple[float, float]]  # each step's loss and gradient norm


class Task(Protocol):
    @property
    def lr(self) -> float: ...

    def model(self, device: torch.device) -> nn.Module: ...

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Return torch's optimizer, whose results every candidate must match."""

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """Return the sequential layers, which FSDP2 shards as units."""

    def batch(self, rank: int) -> torch.Tensor: ...

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor: ...


def fused_adamw(model: nn.Module, task: Task) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), task.lr, weight_decay=WEIGHT_DECAY, fused=True)


@dataclass(frozen=True)
class Linears:
    """Square FP32 linear layers that are fitted to random inputs and targets."""

    layers: int
    width: int
    rows: int

    @classmethod
    def of_size(cls, millions: float, rows: int) -> "Linears":
        width = 1024 if millions >= 2 else 128
        while millions * 1e6 > _MOST_LAYERS * width**2:
            width *= 2
        return cls(math.ceil(millions * 1e6 / width**2), width, rows)

    @property
    def lr(self) -> float:
        return 0.5 / (self.layers * self.width)  # one step then changes the output by about 10%

    def __str__(self) -> str:
        millions = self.layers * self.width**2 / 1e6
        return f"{self.layers} linears of {self.width}x{self.width} ({millions:.1f}M), batch {self.rows}"

    def model(self, device: torch.device) -> nn.Module:
        return self.on_meta().to_empty(device=device).apply(self.initialize)

    def on_meta(self) -> nn.Module:
        """Return the model without values, and seed the generator for `initialize`."""
        torch.manual_seed(0)
        layers = (nn.Linear(self.width, self.width, bias=False, device="meta") for _ in range(self.layers))
        return nn.Sequential(*layers)

    @staticmethod
    def initialize(module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            module.reset_parameters()
            module.weight.detach().mul_(3**0.5)  # keeps the activations' variance constant across layers

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return fused_adamw(model, self)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return list(model.children())

    def batch(self, rank: int) -> torch.Tensor:
        return torch.randn(2, self.rows, self.width, generator=torch.Generator().manual_seed(1 + rank))

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return F.mse_loss(model(batch[0]).float(), batch[1])


@dataclass(frozen=True)
class Gpt:
    """The GPT of `fp8-distopt train`, on random tokens."""

    config: TrainConfig
    ranks: int

    @property
    def lr(self) -> float:
        return self.config.lr / 10  # a rate from early in the warm-up

    def __str__(self) -> str:
        config, tokens = self.config, self.config.batch_size * self.config.seq_len
        return f"a GPT with {config.layers} layers of width {config.width}, {tokens:,} tokens in all"

    def model(self, device: torch.device) -> nn.Module:
        return build_model(dataclasses.replace(self.config, fp8=False), device)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return fused_adamw(model, self)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return list(model.get_submodule("blocks").children())

    def batch(self, rank: int) -> torch.Tensor:
        shape = (self.config.batch_size // self.ranks, self.config.seq_len + 1)
        return torch.randint(VOCAB_SIZE, shape, generator=torch.Generator().manual_seed(1 + rank))

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return next_token_loss(model, batch)


class MismatchError(DistOptError):
    """A candidate's losses or gradient norms differ from the reference's."""


class Reference:
    """The result that candidates must match: torch's optimizer in one process, on all ranks' batches."""

    def __init__(self, task: Task, ranks: int, device: torch.device) -> None:
        model, batches = task.model(device), [task.batch(rank).to(device) for rank in range(ranks)]
        optimizer = task.optimizer(model)
        self._name, self.history = type(optimizer).__name__, []
        for _ in range(STEPS):
            loss = torch.stack([task.loss(model, batch) for batch in batches]).mean()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
            self.history.append((loss.item(), norm.item()))
            optimizer.step()
            optimizer.zero_grad()

    def check(self, histories: Sequence[History], low_precision: bool) -> float:
        """Check the ranks' histories. Return the largest loss error, relative to the range of the losses."""
        tolerance = 0.2 if low_precision else 0.01
        losses = [statistics.fmean(loss for loss, _ in step) for step in zip(*histories, strict=True)]
        expected = [loss for loss, _ in self.history]
        loss_range = max(expected) - min(expected)
        error = max(abs(a - b) for a, b in zip(losses, expected, strict=True)) / loss_range
        if not (error <= tolerance and all(map(math.isfinite, losses))):
            raise MismatchError(f"its losses were {_join(losses)}, and {self._name}'s {_join(expected)}")
        # Adam and Muon ignore the gradients' scale, so only the norm shows a sum in place of a mean.
        norms, norm = [history[0][1] for history in histories], self.history[0][1]
        if not all(math.isclose(each, norm, rel_tol=tolerance) for each in norms):
            raise MismatchError(
                f"its first gradient norms were {_join(norms)}, and {self._name}'s {norm:.4g}"
            )
        return error


def _join(values: Sequence[float]) -> str:
    return " ".join(f"{value:.4g}" for value in values)
