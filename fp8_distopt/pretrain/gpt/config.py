"""The built-in trainer's settings, and the checks on them that need no device or data."""

import operator
from dataclasses import dataclass, field, fields
from typing import Any

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain import wsd
from fp8_distopt.pretrain.limits import MAX_BATCH, MAX_LAYERS, MAX_LENGTH, MAX_RANKS, MAX_WIDTH
from fp8_distopt.pretrain.monitoring.config import LoggerConfig, MonitoringConfig
from fp8_distopt.pretrain.settings import FLOAT32_MAX, FP8_SIZE_MULTIPLE, Affects

_MODEL, _TRAINING = Affects.MODEL, Affects.TRAINING
_BOUNDS = {"at_least": operator.ge, "at_most": operator.le, "above": operator.gt, "below": operator.lt}


def _setting(
    default: Any,
    doc: str,
    affects: Affects = Affects.EXECUTION,
    choices: tuple[str, ...] = (),
    **bounds: float,
) -> Any:
    """Declare a field with its `--help` text. The keywords in `bounds` are those of `_BOUNDS`."""
    metadata = {"doc": doc, "affects": affects, "choices": choices, "bounds": bounds}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class TrainConfig:
    """Settings of the built-in trainer. Each field is a key of `fp8-distopt train`, where None is `auto`."""

    steps: int = _setting(400, "optimizer steps", _TRAINING, at_least=1)
    batch_size: int = _setting(
        24, "sequences per step, over all ranks", _TRAINING, at_least=1, at_most=MAX_BATCH
    )
    micro_batches: int = _setting(1, "backward passes per step on each rank", at_least=1, at_most=MAX_BATCH)
    seq_len: int = _setting(64, "bytes per sequence", _MODEL, at_least=1, at_most=MAX_LENGTH)
    seed: int = _setting(0, "for initialization, data order and sampling", _TRAINING, at_least=0)

    layers: int = _setting(2, "transformer blocks", _MODEL, at_least=1, at_most=MAX_LAYERS)
    width: int = _setting(128, "hidden size", _MODEL, at_least=1, at_most=MAX_WIDTH)
    heads: int = _setting(4, "attention heads", _MODEL, at_least=1, at_most=MAX_WIDTH)

    lr: float = _setting(3e-3, "peak learning rate", _TRAINING, above=0)
    warmup_steps: int = _setting(30, "steps of linear warm-up", _TRAINING, at_least=0)
    min_lr_ratio: float = _setting(
        0.1, "final learning rate, as a fraction of lr", _TRAINING, at_least=0, at_most=1
    )
    beta1: float = _setting(0.9, "decay of Adam's first moment", _TRAINING, at_least=0, below=1)
    beta2: float = _setting(0.95, "decay of Adam's second moment", _TRAINING, at_least=0, below=1)
    weight_decay: float = _setting(0.1, "decoupled decay of matrices and embeddings", _TRAINING, at_least=0)
    max_grad_norm: float = _setting(1.0, "clip to this global norm; 0 does not clip", _TRAINING, at_least=0)

    fp8: bool = _setting(True, "FP8 weights and matmuls in the blocks' linear layers", _TRAINING)
    recipe: str = _setting("current", "FP8 scaling: current, delayed, blockwise or mxfp8", _TRAINING)
    transpose_cache: bool = _setting(True, "keep each FP8 weight's transpose for backward")
    precision: str = _setting("full", "optimizer precision preset: full, balanced or compact", _TRAINING)
    dtype: str = _setting(
        "auto",
        "of all non-FP8 tensors; auto is bfloat16 except on the CPU",
        _TRAINING,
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
    shard_size: int = _setting(
        0, "ranks that share one copy of the state; 0 is all", at_least=0, at_most=MAX_RANKS
    )
    overlap_grad_sync: bool = _setting(True, "reduce-scatter during backward")
    overlap_param_sync: bool = _setting(True, "all-gather during the next forward")
    cuda_graph: bool = _setting(False, "replay each whole iteration as one CUDA graph")

    save: bool = _setting(True, "write checkpoints: periodically, on SIGINT or SIGTERM, and at the end")
    save_interval: int = _setting(100, "steps between checkpoints; 0 saves only at the end", at_least=0)
    keep_checkpoints: int = _setting(3, "newest checkpoints to keep; 0 keeps all", at_least=0)
    resume: bool = _setting(True, "continue from the newest checkpoint; false archives the earlier run")
    may_change: str = _setting("", "keys that may differ from the checkpoint's, such as lr,data")
    timeout: float = _setting(600.0, "seconds that a rank waits for the others", at_least=1, at_most=10**6)

    val_interval: int = _setting(50, "steps between validations; 0 validates only at the end", at_least=0)
    val_batches: int = _setting(
        8, "batches per validation", Affects.VALIDATION, at_least=1, at_most=MAX_BATCH
    )
    prompt: str = _setting("The ", "text that the final sample continues")
    sample_length: int = _setting(200, "bytes to sample; 0 takes no sample", at_least=0, at_most=2**20)
    temperature: float = _setting(0.7, "sampling temperature; 0 is greedy", at_least=0)

    # New keys go last, so that positional arguments keep their meaning.
    optimizer: str = _setting(
        "adamw", "of the blocks' matrices; the rest always gets AdamW", _MODEL, choices=("adamw", "muon")
    )
    momentum: float = _setting(0.95, "decay of Muon's momentum", _TRAINING, at_least=0, below=1)
    shard_params: bool = _setting(False, "keep only each rank's shard of the weights and of the gradients")
    keep_for_backward: bool = _setting(False, "with shard_params, keep weights whole until their backward")
    keep_until_step: bool = _setting(False, "with shard_params, gather weights only once in a step")
    text_key: str = _setting("text", "the key of each document's text, if --data is JSONL")
    schedule: str = _setting(
        "cosine", "of the learning rate; wsd is warm-up, stable, decay", _TRAINING, choices=("cosine", "wsd")
    )
    decay_steps: int = _setting(80, "with schedule=wsd, the last steps, which decay", _TRAINING, at_least=0)
    decay_style: str = _setting("linear", "with schedule=wsd", _TRAINING, choices=tuple(wsd.DECAY_STYLES))
    tensorboard: bool = _setting(True, "log to TensorBoard, if it is installed")
    wandb: bool = _setting(False, "log to Weights & Biases, set up by WANDB_PROJECT and its other variables")
    log_interval: int = _setting(1, "steps between points in TensorBoard and Weights & Biases", at_least=0)
    health_interval: int = _setting(100, "steps between reports of each parameter's health", at_least=0)
    peak_tflops: float | None = _setting(
        None, "of one device, for MFU; auto knows common GPUs", at_least=1e-6
    )
    gather_changes: bool = _setting(False, "all-gather only how the FP8 weights have changed, for slow links")
    wire: str = _setting(
        "auto",
        "of gradients as sent; auto is the preset's",
        _TRAINING,
        choices=("auto", "bf16", "fp8", "int4"),
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if value is None:
                continue
            if isinstance(value, float) and not abs(value) <= FLOAT32_MAX:  # NaN too
                raise ConfigError(f"{name} must be a finite number in float32, not {value}")
            bounds = setting.metadata["bounds"]
            for relation, bound in ({**bounds, "below": 2**63} if setting.type is int else bounds).items():
                if not _BOUNDS[relation](value, bound):
                    raise ConfigError(f"{name} must be {relation.replace('_', ' ')} {bound}, not {value}")
            choices = setting.metadata["choices"]
            if choices and value not in choices:
                raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

        changeable = [setting.name for setting in fields(self) if setting.metadata["affects"] is _TRAINING]
        for key in self.changeable_keys():
            if key not in (*changeable, "data"):
                raise ConfigError(f"may_change takes data, {', '.join(changeable)}; not {key!r}")
        for key in ("shard_grads", "shard_params"):
            if getattr(self, key) and not self.overlap_grad_sync:
                raise ConfigError(f"{key}=true needs overlap_grad_sync=true; change one of the two")
        for key in ("keep_for_backward", "keep_until_step"):
            if getattr(self, key) and not self.shard_params:
                raise ConfigError(f"{key}=true needs shard_params=true; set both, or neither")
        if self.cuda_graph and self.shard_params and not self.keep_until_step:
            raise ConfigError("cuda_graph=true cannot capture shard_params=true; use shard_grads=true")
        if self.gather_changes and self.cuda_graph:
            raise ConfigError("cuda_graph=true cannot capture gather_changes=true; change one of the two")
        if self.gather_changes and self.shard_params and not self.keep_until_step:
            raise ConfigError(
                "gather_changes=true does not apply under shard_params=true; use shard_grads=true"
            )
        if self.device == "xla" and self.shard_params:
            raise ConfigError("device=xla cannot run shard_params=true; use shard_grads=true")
        if self.device == "xla" and self.gather_changes:
            raise ConfigError("device=xla cannot run gather_changes=true; remove that key")
        has_decay_keys = (self.decay_steps, self.decay_style) != (
            TrainConfig.decay_steps,
            TrainConfig.decay_style,
        )
        if has_decay_keys and self.schedule != "wsd":
            raise ConfigError("decay_steps and decay_style need schedule=wsd; set that too, or remove them")
        if self.width % self.heads:
            raise ConfigError(f"width={self.width} must be a multiple of heads={self.heads}")
        if self.fp8 and self.width % FP8_SIZE_MULTIPLE:
            raise ConfigError(
                f"width={self.width} leaves no layer in FP8; "
                f"use a multiple of {FP8_SIZE_MULTIPLE}, or set fp8=false"
            )

    @property
    def monitoring(self) -> MonitoringConfig:
        loggers = (LoggerConfig(key, {}) if getattr(self, key) else None for key in ("tensorboard", "wandb"))
        return MonitoringConfig(self.log_interval, self.health_interval, self.peak_tflops, *loggers)

    def changeable_keys(self) -> list[str]:
        return self.may_change.replace(",", " ").split()

    def validates_after(self, step: int) -> bool:
        return step == self.steps or (self.val_interval > 0 and step % self.val_interval == 0)

    def learning_rate(self, step: int) -> float:
        """Return the rate at `step` (from 1): linear warm-up, then the schedule to the last step."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        decay, style = (
            (self.decay_steps, self.decay_style) if self.schedule == "wsd" else (self.steps, "cosine")
        )
        share = wsd.share_after_warmup(step, self.warmup_steps, decay, self.steps, style)
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * share)

    def micro_batch_size(self, world_size: int) -> int:
        """Return the number of sequences in one forward pass on one rank."""
        parts = world_size * self.micro_batches
        if self.batch_size % parts:
            raise ConfigError(
                f"batch_size={self.batch_size} does not split evenly over {world_size} rank(s) "
                f"with micro_batches={self.micro_batches}; use a multiple of {parts}"
            )
        return self.batch_size // parts
