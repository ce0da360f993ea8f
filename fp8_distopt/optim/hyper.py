"""Hyperparameters: their checks, and their copy on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.graphs import GraphState

# The table's columns. 1 - beta and log(beta) are taken in FP64: from an FP32 beta they would lose 4 digits.
LR, WEIGHT_DECAY, EPS, MIX1, BETA2, MIX2, LOG_BETA1, LOG_BETA2 = range(8)
COLUMNS = 8

_FP32 = torch.finfo(torch.float32)
HYPERPARAMETERS = ("lr", "betas", "eps", "weight_decay")
# AdamW's other options: those that choose among its implementations, and those with one supported value.
IDLE_OPTIONS = ("foreach", "fused", "capturable")
FIXED_OPTIONS = {
    "amsgrad": False,
    "maximize": False,
    "differentiable": False,
    "decoupled_weight_decay": True,
}


class HyperTable:
    """One row per group. Written by `fill_`, since a copy from the host would wait for the device."""

    def __init__(self, groups: int, dtype: torch.dtype, device: torch.device, captures: GraphState) -> None:
        self.table = torch.zeros(groups, COLUMNS, dtype=dtype, device=device)
        self._captures = captures
        self._written: list[list[float | None]] = [[None] * COLUMNS for _ in range(groups)]
        self._tensor_lrs: dict[int, torch.Tensor] = {}
        self._captured_lrs: dict[int, torch.Tensor] = {}  # what a graph copies into the table on each replay

    def assign(self, number: int, group: Mapping[str, Any]) -> None:
        self._write(number, group)
        if (lr := self._captured_lrs.get(number)) is not None and lr is not group["lr"]:
            lr.detach().copy_(self.table.select(0, number).select(0, LR))

    def refresh(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Catches what no assignment announced, such as a tensor changed in place."""
        for number, group in enumerate(groups):
            if self._captures.active:
                self._prepare_for_replay(number, group)
            self._write(number, group)

    def _prepare_for_replay(self, number: int, group: Mapping[str, Any]) -> None:
        read_by_python = [*group["betas"], group["eps"], group["weight_decay"]]
        if isinstance(group["lr"], torch.Tensor) and group["lr"].device == self.table.device:
            self._captured_lrs[number] = group["lr"]
        else:
            read_by_python.append(group["lr"])
        if any(isinstance(value, torch.Tensor) for value in read_by_python):
            raise UsageError(
                "A replayed step cannot follow a hyperparameter that is a tensor, except an lr on the "
                "parameters' device. Use Python numbers: assigning one to a group reaches the graph."
            )

    def _write(self, number: int, group: Mapping[str, Any]) -> None:
        written, row = self._written[number], read_group(group, self.table.device)
        if devices.is_traced(self.table.device):
            return self._upload(number, row)
        for column, value in enumerate(row):
            if isinstance(value, torch.Tensor):
                self.table.select(0, number).select(0, column).copy_(value.detach().reshape(()))
                written[column] = None
            elif value != written[column]:
                if self._captures.active:
                    raise UsageError(
                        "A hyperparameter changed inside a CUDA graph capture, so every replay would set it "
                        "to this value again. Call scheduler.step() outside the graph."
                    )
                self.table.select(0, number).select(0, column).fill_(value)
                written[column] = value

    def _upload(self, number: int, row: Sequence[float | torch.Tensor]) -> None:
        """The whole table, as data. A write to a part would be traced, and compiled for each new value."""
        self._tensor_lrs.pop(number, None)
        if isinstance(lr := row[LR], torch.Tensor):
            self._tensor_lrs[number] = lr
        numbers: list[float | None] = [None if isinstance(value, torch.Tensor) else value for value in row]
        if numbers != self._written[number] or self._tensor_lrs:
            self._written[number] = numbers
            rows = [[value or 0.0 for value in written] for written in self._written]
            self.table.copy_(torch.tensor(rows, dtype=self.table.dtype, device="cpu"))
            for other, lr in self._tensor_lrs.items():
                self.table.select(0, other).select(0, LR).copy_(lr.detach().reshape(()))


def write_number(target: torch.Tensor, value: float) -> None:
    """Into a 0-d tensor, without waiting for the device and without a compilation."""
    if devices.is_traced(target.device):
        target.copy_(torch.tensor(value, dtype=target.dtype, device="cpu"))
    else:
        target.fill_(value)


def read_group(group: Mapping[str, Any], device: torch.device | None) -> list[float | torch.Tensor]:
    """A checked row of the table. A learning rate that is a tensor on `device` is passed on unread."""
    for option, only in FIXED_OPTIONS.items():
        if group.get(option, only) != only:
            raise ConfigError(f"DistributedAdam does not support {option}={group[option]!r}. Remove it.")
    betas, lr = group["betas"], group["lr"]
    if not isinstance(betas, Sequence) or isinstance(betas, str) or len(betas) != 2:
        raise ConfigError(f"betas={betas!r} is not a pair. Pass two numbers, such as (0.9, 0.999).")
    beta1, beta2 = (_number(f"betas[{i}]", beta, below=1.0) for i, beta in enumerate(betas))
    corrected = group.get("bias_correction", True)  # a key of Apex's groups
    on_device = isinstance(lr, torch.Tensor) and lr.numel() == 1 and lr.device == device
    return [
        lr if on_device else _number("lr", lr),
        _number("weight_decay", group["weight_decay"]),
        max(_number("eps", group["eps"]), _FP32.tiny),  # padding must not divide 0 by 0
        1 - beta1,
        beta2,
        1 - beta2,
        math.log(beta1) if beta1 and corrected else -math.inf,
        math.log(beta2) if beta2 and corrected else -math.inf,
    ]


def positive_or_none(name: str, value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0):
        raise ConfigError(f"{name}={value!r} is impossible. Pass a number above 0, or None.")
    return None if value is None else float(value)


def _number(name: str, value: Any, below: float = _FP32.max) -> float:
    is_scalar = isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    if not is_scalar or not 0 <= float(value) < below:
        wanted = (
            "a number from 0 up, within FP32's range"
            if below == _FP32.max
            else f"a number from 0 to below {below:g}"
        )
        raise ConfigError(f"{name}={value!r} is impossible. Pass {wanted}.")
    return float(value)
