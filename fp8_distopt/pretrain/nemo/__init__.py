"""Pretraining megatron-core's GPT from a NeMo config."""
