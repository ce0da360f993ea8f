"""What the contenders train. Every call gives the same first weights, and the same data."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import nn

from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.data import VOCAB_SIZE
from fp8_distopt.pretrain.gpt.model import next_token_loss
from fp8_distopt.pretrain.gpt.trainer import build_model

MAX_GRAD_NORM = 1.0
WEIGHT_DECAY = 0.01


class Task(Protocol):
    @property
    def lr(self) -> float: ...

    def model(self, device: torch.device) -> nn.Module: ...

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The layers that run one after the other."""

    def batch(self, number: int) -> torch.Tensor:
        """One rank's."""

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True)
class Linears:
    """Square FP32 linear layers that learn to map noise to other noise."""

    layers: int
    width: int
    rows: int

    @classmethod
    def of_size(cls, millions: float, rows: int) -> Linears:
        width = 1024 if millions >= 2 else 128
        return cls(math.ceil(millions * 1e6 / width**2), width, rows)

    @property
    def lr(self) -> float:
        return 0.5 / (self.layers * self.width)  # a step then moves the output by about a tenth

    def __str__(self) -> str:
        millions = self.layers * self.width**2 / 1e6
        return f"{self.layers} linears of {self.width}x{self.width} ({millions:.1f}M), batch {self.rows}"

    def model(self, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(self.width, self.width, False, device) for _ in range(self.layers)))
        for weight in model.parameters():
            weight.detach().mul_(3**0.5)  # or the signal would die away, layer by layer
        return model

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return list(model.children())

    def batch(self, number: int) -> torch.Tensor:
        return torch.randn(2, self.rows, self.width, generator=torch.Generator().manual_seed(1 + number))

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return F.mse_loss(model(batch[0]).float(), batch[1])


@dataclass(frozen=True)
class Gpt:
    """The trainer's GPT, on random bytes."""

    config: TrainConfig
    ranks: int

    @property
    def lr(self) -> float:
        return self.config.lr / 10  # as early in its warm-up

    def __str__(self) -> str:
        config, tokens = self.config, self.config.batch_size * self.config.seq_len
        return f"a GPT with {config.layers} layers of width {config.width}, {tokens:,} tokens in all"

    def model(self, device: torch.device) -> nn.Module:
        return build_model(dataclasses.replace(self.config, fp8=False), device)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return list(model.get_submodule("blocks").children())

    def batch(self, number: int) -> torch.Tensor:
        shape = (self.config.batch_size // self.ranks, self.config.seq_len + 1)
        return torch.randint(VOCAB_SIZE, shape, generator=torch.Generator().manual_seed(1 + number))

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return next_token_loss(model, batch)
