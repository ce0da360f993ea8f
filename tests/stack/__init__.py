"""Megatron with Transformer Engine's layers on CPU ranks. Tests import `forks` and `loop`; see docs/ci.md."""
