"""Transformer Engine's NVFP4 weights: the number format, its tensor class, and the storage of a bucket."""
