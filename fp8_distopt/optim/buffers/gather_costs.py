"""What a bucket's weights cost to gather and to hold, for the memory report and for `plan`."""

from fp8_distopt.layout import CHUNK
from fp8_distopt.optim.buffers.param_table import BucketKey
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.recipes import MX_BLOCK


def gathers_per_step(weights: WeightStorage, backwards: int) -> int:
    """A sharded bucket is gathered for each forward and each backward.

    That is an upper bound: a few buckets are still in the pool then, and backward reads no embedding.
    """
    if weights.is_sharded:
        return backwards * (1 if weights.is_kept_for_backward else 2)
    return int(weights.key.formats is not None)


def gathered_per_step(weights: WeightStorage, backwards: int) -> int:
    return gathers_per_step(weights, backwards) * sum(flat.nbytes for flat in weights.buffers_to_gather())


def weight_bytes_per_chunk(key: BucketKey) -> int:
    """Return what `shard_params` holds of the weights, for each chunk of a rank's own shard."""
    return CHUNK * key.dtype.itemsize + CHUNK // MX_BLOCK.columns * key.local_scales
