"""In place of `apex.contrib.optimizers.distributed_fused_adam`. It does not need Apex."""

from fp8_distopt.integrations.apex.optimizer import DistributedFusedAdam

__all__ = ["DistributedFusedAdam"]
