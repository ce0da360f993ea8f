"""The most memory that a rank holds while its optimizer is built.

Building starts with the converted model, whose FP8 weights still have the values that they were cast from.
It allocates one bucket at a time, moves the parameters in, and frees what they held. The pools come last.
A bucket that `shard_params` shards is whole only while its parameters move in.

From the meta device, building starts with a slice of what `init_fn` has written. Each bucket gathers its own
parameters' values, and frees the slices.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.optim.memory import bucket_bytes
from fp8_distopt.plan.buffers import Allocation
from fp8_distopt.runtime import slabs

# For each element of a slab of FP8 weights. The plain torch kernels take this many, and Numba under half.
_TEMPORARY_BYTES = 56


def startup_peak(engines: Sequence[Allocation], held_at_end: int, from_meta: bool = False) -> int:
    """Return the peak in bytes, for engines that are built in this order."""
    ranks = engines[0].buffer.sharding.shards * engines[0].buffer.sharding.replicas

    def at_start(param: torch.Tensor) -> int:
        return -(-param.numel() // ranks) * param.dtype.itemsize if from_meta else _model_bytes(param)

    held = peak = sum(at_start(info.param) for each in engines for info in each.buffer.table)
    for engine in engines:
        held += sum(tensor.nbytes for tensor in engine.scales.tensors())
        trainable = [(bucket.weights, bucket) for bucket in engine.buffer.buckets]
        for weights, bucket in (*trainable, *((frozen, None) for frozen in engine.buffer.frozen)):
            held += sum(bucket_bytes(weights, bucket).values())
            params = [info.param for info, _ in weights.members]
            whole = weights.gathered_bytes + from_meta * sum(map(_model_bytes, params))
            peak = max(peak, held + whole + _TEMPORARY_BYTES * _slab_numel(weights))
            held -= sum(map(at_start, params))
    return max(peak, held_at_end)


def _model_bytes(param: torch.Tensor) -> int:
    if not isinstance(param, Fp8Weight):
        return param.nbytes
    fp8 = param.fp8
    master = None if fp8.master is None else fp8.master.values
    parts = (fp8.data, fp8.scale, fp8.transposed, fp8.transposed_scale, master)
    return sum(part.nbytes for part in parts if part is not None)


def _slab_numel(weights: WeightStorage) -> int:
    """Plain weights need no temporaries. A band of a very wide matrix is larger than a slab."""
    if weights.key.fp8_format is None:
        return 0
    device, shapes = weights.buffer.device, [info.param.shape for info, _ in weights.members]
    band = max(slabs.bands(shape, device)[0].stop * shape[1] for shape in shapes)
    return max(band, min(weights.plan.numel, slabs.slab_numel(device)))
