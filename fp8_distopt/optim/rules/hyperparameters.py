"""Hyperparameters: their checks, and their copy on the device, which a CUDA graph reads on each replay."""

import copy
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.optim.rules.rule import UpdateRule
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.graphs import CudaGraphState

FP32_MAX = torch.finfo(torch.float32).max
Group = Mapping[str, Any]


class HyperparameterTable:
    """One row per group: the learning rate, then what the group's rule reads.

    It is written with `fill_`, since a copy from the host would wait for the device.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        rules: Sequence[UpdateRule],
        counts: Sequence[int],
        like: torch.Tensor,
        cuda_graphs: CudaGraphState,
    ) -> None:
        self.table = like.new_zeros(len(rules), max(counts))
        self._rules, self._cuda_graphs = rules, cuda_graphs
        self._written: list[list[float | None]] = [[None] * max(counts) for _ in rules]
        self._tensor_lrs: dict[int, torch.Tensor] = {}
        self._captured_lrs: dict[int, torch.Tensor] = {}  # what a graph copies into the table on each replay
        self.host_settings = [
            rule.read_host_settings(group) for rule, group in zip(rules, groups, strict=True)
        ]
        self._layouts = [_layout(rule, group) for rule, group in zip(rules, groups, strict=True)]
        self._is_frozen = False  # a captured step holds the host settings
        self.refresh(groups)

    def assign(self, number: int, group: Group) -> None:
        """Write one group's new settings through to the device."""
        self._write(number, group)
        if (lr := self._captured_lrs.get(number)) is not None and lr is not group["lr"]:
            lr.detach().copy_(self._cell(number, 0))

    def refresh(self, groups: Sequence[Group]) -> None:
        """Pick up changes that were not assignments, such as a tensor changed in place."""
        for number, group in enumerate(groups):
            if self._cuda_graphs.is_capturing:
                self._prepare_for_replay(number, group)
            self._write(number, group)
        self._is_frozen |= self._cuda_graphs.is_capturing

    def _cell(self, number: int, column: int) -> torch.Tensor:
        return self.table.select(0, number).select(0, column)

    def _prepare_for_replay(self, number: int, group: Group) -> None:
        values = {key: group[key] for key in self._rules[number].hyperparameters}
        if isinstance(group["lr"], torch.Tensor) and group["lr"].device == self.table.device:
            self._captured_lrs[number] = values.pop("lr")
        read_on_host = [x for v in values.values() for x in (v if isinstance(v, Sequence) else [v])]
        if any(isinstance(value, torch.Tensor) for value in read_on_host):
            raise UsageError(
                "A replayed step cannot follow a hyperparameter that is a tensor, except an lr on the "
                "parameters' device. Use Python numbers: assigning one to a group reaches the graph."
            )

    def _write(self, number: int, group: Group) -> None:
        written, row = self._written[number], _read_row(self._rules[number], group, self.table.device)
        self._follow_on_host(number, group)
        if devices.is_xla(self.table.device):
            return self._upload(number, row)
        for column, value in enumerate(row):
            if isinstance(value, torch.Tensor):
                self._cell(number, column).copy_(value.detach().reshape(()))
                written[column] = None
            elif value != written[column]:
                if self._cuda_graphs.is_capturing:
                    raise UsageError(
                        "A hyperparameter changed inside a CUDA graph capture, so every replay would set it "
                        "to this value again. Call scheduler.step() outside the graph."
                    )
                self._cell(number, column).fill_(value)
                written[column] = value

    def _follow_on_host(self, number: int, group: Group) -> None:
        rule = self._rules[number]
        for key, value in _layout(rule, group).items():
            if value != self._layouts[number][key]:
                raise UsageError(f"A group's {key!r} is fixed at construction. Build a new optimizer.")
        settings = rule.read_host_settings(group)
        if self._is_frozen and settings != self.host_settings[number]:
            raise UsageError(
                f"This setting of group {number} decides which operations a step runs, so a CUDA graph's "
                "replays cannot follow it. Build a new optimizer, load this one's state, and capture again."
            )
        self.host_settings[number] = settings

    def _upload(self, number: int, row: Sequence[float | torch.Tensor]) -> None:
        """Upload the whole table as data. XLA would compile a write to one cell anew for each value."""
        self._tensor_lrs.pop(number, None)
        if isinstance(lr := row[0], torch.Tensor):
            self._tensor_lrs[number] = lr
        numbers: list[float | None] = [None if isinstance(value, torch.Tensor) else value for value in row]
        if numbers != self._written[number][: len(row)] or self._tensor_lrs:
            self._written[number][: len(row)] = numbers
            rows = [[value or 0.0 for value in written] for written in self._written]
            self.table.copy_(torch.tensor(rows, dtype=self.table.dtype, device="cpu"))
            for other, lr in self._tensor_lrs.items():
                self._cell(other, 0).copy_(lr.detach().reshape(()))


def _layout(rule: UpdateRule, group: Group) -> dict[str, Any]:
    return {key: copy.copy(group.get(key)) for key in rule.layout_keys}


def read_group(
    rule: UpdateRule, group: Group, device: torch.device | None = None
) -> list[float | torch.Tensor]:
    """Check a group, and return its row. A learning rate that is a tensor on `device` is passed on unread."""
    rule.read_host_settings(group)
    return _read_row(rule, group, device)


def _read_row(rule: UpdateRule, group: Group, device: torch.device | None) -> list[float | torch.Tensor]:
    for option, only in rule.fixed_options.items():
        if group.get(option, only) != only:
            raise ConfigError(f"This optimizer does not support {option}={group[option]!r}. Remove it.")
    lr = group["lr"]
    on_device = isinstance(lr, torch.Tensor) and lr.numel() == 1 and lr.device == device
    return [lr if on_device else checked_number("lr", lr), *rule.read_group(group)]


def positive_or_none(name: str, value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0):
        raise ConfigError(f"{name}={value!r} is invalid. Pass a number above 0, or None.")
    return None if value is None else float(value)


def checked_betas(betas: Any) -> tuple[float, float]:
    if not isinstance(betas, Sequence) or isinstance(betas, str) or len(betas) != 2:
        raise ConfigError(f"betas={betas!r} is not a pair. Pass two numbers, such as (0.9, 0.999).")
    beta1, beta2 = (checked_number(f"betas[{i}]", beta, below=1.0) for i, beta in enumerate(betas))
    return beta1, beta2


def checked_number(name: str, value: Any, below: float = FP32_MAX) -> float:
    """Return a hyperparameter as a float, or raise unless it is from 0 to below `below`."""
    is_scalar = isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    if not is_scalar or not 0 <= float(value) < below:
        raise ConfigError(f"{name}={value!r} is invalid. Pass a number in [0, {below:g}).")
    return float(value)
