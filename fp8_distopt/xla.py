"""The calls into torch_xla, which is imported only once an XLA tensor has been seen or asked for."""
