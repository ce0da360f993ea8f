"""`shard_params`: each rank keeps its shard of the weights, and a bucket is gathered when it is read.

Start with `gather_sync.py`, which defines the terms.
"""
