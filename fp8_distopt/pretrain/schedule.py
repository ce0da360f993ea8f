"""The learning rate, as a pure function of the step."""

import math

from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.contract import AnyConfig


def learning_rate(config: AnyConfig, step: int) -> float:
    """Linear warm-up, then cosine decay that ends on the last step. Steps count from 1."""
    if not isinstance(config, TrainConfig):
        return config.schedule.learning_rate(step)
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - config.warmup_steps) / (config.steps - config.warmup_steps)
    floor = config.min_lr_ratio
    return config.lr * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)
