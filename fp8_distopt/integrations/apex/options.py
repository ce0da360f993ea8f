"""Checks and translates Apex's options for dtypes, devices and process groups."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fp8_distopt.errors import ConfigError
from fp8_distopt.precision import Precision

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class OptionError(ConfigError, RuntimeError):
    """Both a ValueError and a RuntimeError, because Apex raises one or the other for a bad option."""


@dataclass(frozen=True)
class Dtypes:
    dtype: torch.dtype
    grad_sync_dtype: torch.dtype
    param_sync_dtype: torch.dtype

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            choices = (*_FLOATS, torch.float64, *_INTEGERS) if name == "param_sync_dtype" else _FLOATS
            if value not in choices:
                raise OptionError(
                    f"{name}={value!r} is not supported. Choose from: {', '.join(map(str, choices))}."
                )

    def precision(self, short_masters: bool, scaled: bool) -> Precision:
        grad = "bf16" if self.grad_sync_dtype == torch.bfloat16 else "fp32"
        # Apex's scaled FP16 moments become BF16, which has the same size and needs no scale.
        moments = "bf16" if scaled or self.dtype == torch.bfloat16 else "fp32"
        master = "int16" if scaled else "remainder" if short_masters or moments == "bf16" else "fp32"
        return Precision(grad, grad, master, moments, moments)

    def warn_of_fp16(self, scaled: bool) -> None:
        widened = ["dtype"] * (self.dtype == torch.float16 and not scaled)
        widened += ["grad_sync_dtype"] * (self.grad_sync_dtype == torch.float16)
        if widened:
            warnings.warn(
                f"torch.float16 in {' and '.join(widened)} is widened to FP32, which takes twice the bytes. "
                "Pass torch.bfloat16 for two bytes a value.",
                stacklevel=3,
            )


def check_storage(dtypes: Dtypes, store_params: bool, remainders: bool, scaled: bool) -> None:
    """Reject the combinations of storage options that Apex rejects."""
    if remainders and store_params:
        raise OptionError("store_param_remainders=True replaces stored parameters. Pass store_params=False.")
    if remainders and (dtypes.dtype, dtypes.param_sync_dtype) != (torch.float32, torch.bfloat16):
        raise OptionError(
            "store_param_remainders=True extends BF16 weights to FP32. Pass dtype=torch.float32 and "
            "param_sync_dtype=torch.bfloat16."
        )
    if scaled and not store_params:
        raise OptionError("with_scaled_states=True scales stored parameters too. Pass store_params=True.")
    if scaled and dtypes.dtype == torch.float32:
        raise OptionError(
            "with_scaled_states=True is for 16-bit state. Pass dtype=torch.float16 or torch.bfloat16."
        )


def check_device(device: torch.device | str | int | None, actual: torch.device) -> None:
    """Require `device` to match the parameters. A bare "cuda" is Apex's default, and matches any device."""
    if device is None or device == "cuda":
        return
    wanted = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if wanted.type != actual.type or wanted.index not in (None, actual.index or 0):
        raise OptionError(
            f"device={device!r}, but the parameters are on {actual}, where their state must be too. "
            "Move the model first, or omit device."
        )


def size_of(group: dist.ProcessGroup | None) -> int:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise OptionError(
            f"{group!r} is not a process group that this rank belongs to. Pass each rank its own groups."
        )
    return dist.get_world_size(group) if dist.is_initialized() else 1


def sharding(
    process_group: dist.ProcessGroup | None,
    distributed: dist.ProcessGroup | None,
    redundant: dist.ProcessGroup | None,
) -> dict[str, Any]:
    """Return the keywords of `DistributedAdam` that divide the ranks as Apex's groups do."""
    ranks = size_of(process_group)
    shards = ranks if distributed is None else size_of(distributed)
    replicas = 1 if redundant is None else size_of(redundant)
    if shards * replicas != ranks:
        raise OptionError(
            f"distributed_process_group has {shards} rank(s) and redundant_process_group {replicas}, but "
            f"process_group has {ranks}. Pass groups whose sizes multiply to that."
        )
    return {"shard_size": shards, "shard_group": distributed, "replica_group": redundant}


def require_two_norm(norm_type: float) -> None:
    if float(norm_type) != 2:
        raise OptionError(f"norm_type={norm_type!r} is not supported. Pass 2.")


def warn_of_low_utilization(bucket_bytes: Iterable[int], cap_bytes: float) -> None:
    sizes = list(bucket_bytes)
    if sizes and (share := sum(sizes) / sum(max(size, cap_bytes) for size in sizes)) < 0.7:
        warnings.warn(
            f"The buckets reach {share:.1%} of their cap. That wastes no memory here, but smaller buckets "
            "are reduced earlier in backward. Consider decreasing the bucket_cap_mb argument.",
            stacklevel=4,
        )
