"""Checkpoints: state keyed by parameter name and offset, on `torch.distributed.checkpoint`."""
