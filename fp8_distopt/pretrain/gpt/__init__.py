"""The built-in trainer: a small byte-level GPT in plain PyTorch."""
