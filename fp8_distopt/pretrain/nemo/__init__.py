"""The trainer behind `train --config`: megatron-core's GPT, built from a NeMo config."""
