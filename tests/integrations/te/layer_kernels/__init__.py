"""The stand-in kernels that Megatron's layers and optimizer need, beyond those of a linear layer.

`stand_in.load()` adds each module's `KERNELS` to `transformer_engine_torch`.
"""

MODULES = ("activations", "grouped", "multi_tensor", "norms", "nvfp4", "remainders", "shard_casts")
