"""The settings of a training run, and the checks that need no device or data."""

import math
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any

from fp8_distopt.errors import ConfigError

FP8_SIZE_MULTIPLE = 16
FLOAT32_MAX = 3.4e38


class Role(Enum):
    """What a key's change means to a run that is resumed."""

    SHAPE = auto()  # another model
    COURSE = auto()  # the same model, trained differently
    FREE = auto()  # speed, layout or reporting


def _setting(
    default: Any,
    meaning: str,
    role: Role = Role.FREE,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    above: float | None = None,
    below: float | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    bounds = {"at least": at_least, "at most": at_most, "above": above, "below": below}
    bounds = {relation: bound for relation, bound in bounds.items() if bound is not None}
    metadata = {"meaning": meaning, "role": role, "bounds": bounds, "choices": choices}
    return field(default=default, metadata=metadata)


_RELATIONS = {
    "at least": lambda value, bound: value >= bound,
    "at most": lambda value, bound: value <= bound,
    "above": lambda value, bound: value > bound,
    "below": lambda value, bound: value < bound,
}


@dataclass(frozen=True)
class TrainConfig:
    """Every field is a key of `fp8-distopt train`. None is written `auto` there."""

    steps: int = _setting(400, "optimizer steps", Role.COURSE, at_least=1)
    batch_size: int = _setting(24, "sequences per step, over all ranks", Role.COURSE, at_least=1)
    micro_batches: int = _setting(1, "backward passes per step on each rank", at_least=1)
    seq_len: int = _setting(64, "bytes per sequence", Role.SHAPE, at_least=1)
    seed: int = _setting(
        0, "fixes the first weights, the data order and the sample", Role.COURSE, at_least=0, below=2**63
    )

    layers: int = _setting(2, "transformer blocks", Role.SHAPE, at_least=1)
    width: int = _setting(128, "hidden size", Role.SHAPE, at_least=1)
    heads: int = _setting(4, "attention heads", Role.SHAPE, at_least=1)

    lr: float = _setting(3e-3, "peak learning rate", Role.COURSE, above=0)
    warmup_steps: int = _setting(
        30, "steps of linear warm-up, before the cosine decay", Role.COURSE, at_least=0
    )
    min_lr_ratio: float = _setting(
        0.1, "last learning rate, as a share of lr", Role.COURSE, at_least=0, at_most=1
    )
    beta1: float = _setting(0.9, "decay of Adam's first moment", Role.COURSE, at_least=0, below=1)
    beta2: float = _setting(0.95, "decay of Adam's second moment", Role.COURSE, at_least=0, below=1)
    weight_decay: float = _setting(0.1, "AdamW decay of matrices and embeddings", Role.COURSE, at_least=0)
    max_grad_norm: float = _setting(1.0, "clip to this global norm; 0 does not clip", Role.COURSE, at_least=0)

    fp8: bool = _setting(True, "FP8 weights and matmuls in the blocks' linear layers", Role.COURSE)
    recipe: str = _setting("current", "FP8 scaling: current, delayed, blockwise or mxfp8", Role.COURSE)
    transpose_cache: bool = _setting(True, "keep each FP8 weight's transpose for backward")
    precision: str = _setting(
        "full", "of gradients, masters and moments: full, balanced or compact", Role.COURSE
    )
    dtype: str = _setting(
        "auto",
        "of all that is not FP8; auto is bfloat16 except on the CPU",
        Role.COURSE,
        choices=("auto", "float32", "bfloat16"),
    )

    device: str = _setting(
        "auto",
        "auto takes the first of cuda, xpu, mps, a TPU and cpu",
        choices=("auto", "cpu", "cuda", "xpu", "mps", "xla"),
    )
    kernels: str = _setting("auto", "the optimizer's kernel back end")
    bucket_cap_mb: float | None = _setting(None, "MiB of gradients per bucket", above=0)
    shard_grads: bool = _setting(False, "keep only each rank's shard of the gradients")
    shard_size: int = _setting(0, "ranks that share one copy of the state; 0 is all", at_least=0)
    overlap_grad_sync: bool = _setting(True, "reduce-scatter during backward")
    overlap_param_sync: bool = _setting(True, "all-gather during the next forward")
    cuda_graph: bool = _setting(False, "replay each whole iteration as one CUDA graph")

    save: bool = _setting(True, "write checkpoints: periodically, on SIGINT or SIGTERM, and at the end")
    save_interval: int = _setting(
        100, "steps between checkpoints; 0 saves only when the run ends", at_least=0
    )
    keep_checkpoints: int = _setting(3, "how many of the newest to keep; 0 keeps all", at_least=0)
    resume: bool = _setting(True, "continue from the newest checkpoint; false sets the earlier run aside")
    may_change: str = _setting("", "keys that may differ from the checkpoint's, such as lr,data")
    timeout: float = _setting(600.0, "seconds that a rank waits for the others", at_least=1, at_most=10**6)

    val_interval: int = _setting(50, "steps between validations; 0 validates only at the end", at_least=0)
    val_batches: int = _setting(8, "batches per validation", at_least=1)
    prompt: str = _setting("The ", "text that the final sample continues")
    sample_length: int = _setting(200, "bytes to sample; 0 takes no sample", at_least=0)
    temperature: float = _setting(0.7, "of the sample; 0 takes the likeliest byte", at_least=0)

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if value is None:
                continue
            if isinstance(value, float) and not abs(value) <= FLOAT32_MAX:  # NaN too
                raise ConfigError(f"{name} must be a finite number in float32, not {value}")
            for relation, bound in setting.metadata["bounds"].items():
                if not _RELATIONS[relation](value, bound):
                    raise ConfigError(f"{name} must be {relation} {bound}, not {value}")
            choices = setting.metadata["choices"]
            if choices and value not in choices:
                raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

        courses = [setting.name for setting in fields(self) if setting.metadata["role"] is Role.COURSE]
        for key in self.changeable_keys():
            if key not in (*courses, "data"):
                raise ConfigError(f"may_change takes data, {', '.join(courses)}; not {key!r}")
        if self.shard_grads and not self.overlap_grad_sync:
            raise ConfigError("shard_grads=true needs overlap_grad_sync=true; change one of the two")
        if self.width % self.heads:
            raise ConfigError(f"width={self.width} must be a multiple of heads={self.heads}")
        if self.fp8 and self.width % FP8_SIZE_MULTIPLE:
            raise ConfigError(
                f"width={self.width} leaves no layer in FP8; "
                f"use a multiple of {FP8_SIZE_MULTIPLE}, or set fp8=false"
            )

    def changeable_keys(self) -> list[str]:
        return self.may_change.replace(",", " ").split()

    def validates_after(self, step: int) -> bool:
        return step == self.steps or (self.val_interval > 0 and step % self.val_interval == 0)

    def learning_rate(self, step: int) -> float:
        """Return the rate at `step` (from 1): linear warm-up, then cosine decay to the last step."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        progress = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        floor = self.min_lr_ratio
        return self.lr * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)

    def micro_batch_size(self, world_size: int) -> int:
        """Sequences in one forward pass of one rank."""
        parts = world_size * self.micro_batches
        if self.batch_size % parts:
            raise ConfigError(
                f"batch_size={self.batch_size} does not split evenly over {world_size} rank(s) "
                f"with micro_batches={self.micro_batches}; use a multiple of {parts}"
            )
        return self.batch_size // parts
