"""The `fp8-distopt train` command.

The modules here serve both trainers: `gpt/`, the built-in GPT, and `nemo/`, megatron-core's GPT from a NeMo
config. `command` builds a `Job`, `launch` starts its ranks, and each rank runs `loop.train`.
"""
