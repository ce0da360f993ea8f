"""Megatron's `muon_*` settings, and what each means to the engine. This module does not import Megatron."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8_distopt.optim.buffers.attributes import TensorParallel
from fp8_distopt.optim.rules.muon import DEFAULT_COEFFICIENTS, Muon
from fp8_distopt.optim.rules.newton_schulz import Triple


class _Table(NamedTuple):
    triples: list[Triple]
    cycles: bool  # further steps start over, and otherwise they repeat the last triple


# The values are those of NVIDIA's emerging-optimizers 0.3.0, which credits the sources named here.
_COEFFICIENTS = {
    "simple": _Table([DEFAULT_COEFFICIENTS], cycles=True),
    "quintic": _Table(  # modded-nanogpt
        [
            (4.0848, -6.8946, 2.927),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        ],
        cycles=True,
    ),
    "polar_express": _Table(  # arXiv:2505.16932
        [
            (8.2051, -22.9019, 16.4607),
            (4.0664, -2.8612, 0.5184),
            (3.9096, -2.8234, 0.525),
            (3.2856, -2.4153, 0.4853),
            (2.2779, -1.6198, 0.3985),
            (1.8726, -1.2307, 0.3585),
            (1.8564, -1.2132, 0.3568),
            (1.875, -1.25, 0.375),
        ],
        cycles=False,
    ),
    "cans": _Table(  # arXiv:2506.10935
        [
            (8.4703, -25.1081, 18.6293),
            (4.1828, -3.1087, 0.5806),
            (3.9619, -2.9541, 0.563),
            (3.2866, -2.4647, 0.5074),
            (2.2737, -1.6447, 0.4162),
        ],
        cycles=False,
    ),
    "aol": _Table(  # flash-newton-schulz
        [
            (4.0098, -7.0585, 2.4635),
            (3.4585, -5.5479, 2.5959),
            (2.7573, -3.2939, 1.4254),
            (2.7215, -3.0494, 1.3169),
        ],
        cycles=True,
    ),
    "deepseekv4": _Table([DEFAULT_COEFFICIENTS] * 8 + [(2.0, -1.5, 0.5)], cycles=False),
}
# The square of the update's factor, from a matrix's rows and columns.
_SQUARED_SCALES: dict[str, Callable[[int, int], float]] = {
    "spectral": max,
    "unit_rms_norm": lambda rows, columns: rows / columns,
    "shape_scaling": lambda rows, columns: max(1, rows / columns),
}
# Megatron-LM offers "low", which torch ignores. "medium" means BF16, where the device has units for it.
_DTYPES = {"medium": None, "high": torch.float32, "highest": torch.float32, "low": torch.float32}

CHOICES: dict[str, Collection[str]] = {
    "scale_mode": _SQUARED_SCALES,
    "fp32_matmul_prec": _DTYPES,
    "coefficient_type": _COEFFICIENTS,
    # Without sharded weights, the last two have the arithmetic of the first.
    "tp_mode": ("duplicated", "blockwise", "distributed", "auto", "layer_sharded"),
    "scalar_optimizer": ("adam", "lion"),
}
NAMES = ("muon", "dist_muon")  # of the optimizer. The state is sharded under both.


class QkvRows(NamedTuple):
    """The rows that one query group has in a fused weight. The groups follow each other."""

    by_projection: tuple[int, ...]
    by_head: tuple[int, ...]

    @classmethod
    def of(cls, heads: int, query_groups: int, head_width: int, gated: bool = False) -> QkvRows:
        heads_of_each = [heads // query_groups] * (1 + gated) + [1, 1]
        return cls(tuple(count * head_width for count in heads_of_each), (head_width,) * sum(heads_of_each))


@dataclass(frozen=True)
class MuonSettings:
    """The fields of Megatron's `OptimizerConfig`, without their prefix, and with the defaults of 0.21."""

    momentum: float = 0.95
    nesterov: bool = False
    scale_mode: str = "spectral"
    extra_scale_factor: float = 1.0
    fp32_matmul_prec: str = "medium"
    coefficient_type: str = "quintic"
    num_ns_steps: int = 5
    tp_mode: str = "duplicated"
    split_qkv: bool = True
    split_qkv_per_head: bool = False
    split_mla_qkv: bool = False
    scalar_optimizer: str = "adam"

    def rule(self) -> Muon:
        squared, extra = _SQUARED_SCALES[self.scale_mode], self.extra_scale_factor
        return Muon(
            _DTYPES[self.fp32_matmul_prec],
            {self.scale_mode: lambda rows, columns: math.sqrt(squared(rows, columns)) * extra},
        )

    def fixed_hyperparameters(self) -> dict[str, Any]:
        """Return the keys of a Muon group that, in Megatron, neither an override nor a checkpoint sets."""
        triples, cycles = _COEFFICIENTS[self.coefficient_type]
        steps, count = range(self.num_ns_steps), len(triples)
        return {
            "nesterov": self.nesterov,
            "ns_coefficients": tuple(triples[n % count if cycles else min(n, count - 1)] for n in steps),
            "ns_steps": self.num_ns_steps,
            "eps": 1e-7,
            "adjust_lr_fn": self.scale_mode,
        }

    def matrix_attributes(
        self,
        rows: int,
        qkv: QkvRows | None,
        partition_dim: int | None,
        tp_size: int,
        tp_group: dist.ProcessGroup | None = None,
    ) -> tuple[tuple[int, ...] | None, TensorParallel | None]:
        """Return the `split` and the `tensor_parallel` of a weight that has `rows` on this rank."""
        split = None
        if self.split_qkv and qkv and rows % sum(qkv.by_head) == 0:  # or else TP has cut a query group
            if self.split_qkv_per_head:  # each head is whole on one rank
                return qkv.by_head * (rows // sum(qkv.by_head)), None
            split = qkv.by_projection
        if partition_dim is None or tp_size == 1 or self.tp_mode == "blockwise":
            return split, None
        return split, TensorParallel(partition_dim, tp_size, self.tp_mode != "distributed", tp_group)
