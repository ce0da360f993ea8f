"""`local_part` against what `distribute_tensor` hands each rank."""

import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from fp8_distopt.runtime import dtensors


def check_parts():
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    kinds = Replicate(), Shard(0), Shard(1)
    cases = [(line, [each]) for each in (*kinds, _StridedShard(0, split_factor=2))]
    cases += [(square, list(pair)) for pair in itertools.product(kinds, kinds)]
    counts = []
    for (mesh, placements), shape in itertools.product(cases, [(8, 4), (16, 3), (5, 1)]):
        if shape[0] % 8 and isinstance(placements[0], _StridedShard):
            continue  # older versions of torch refuse it
        whole = torch.arange(shape[0] * shape[1]).view(shape).float()
        tensor = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        part, local = dtensors.local_part(tensor, range(4)), tensor.to_local()
        assert (part.global_shape, part.shape) == (shape, local.shape), placements
        assert torch.equal(part.take(whole), local)
        assert all(own <= most for own, most in zip(part.shape, part.largest_shape, strict=True))
        count = torch.zeros(shape)
        for box in part.boxes():
            assert torch.equal(whole[box.in_whole], local[box.in_local])
            count[box.in_whole] += part.is_first
        counts.append(count.flatten())
    counts.append(torch.tensor([dtensors.local_part(torch.ones(2), range(4)).is_first]))
    dist.all_reduce(total := torch.cat(counts))
    assert total.eq(1).all()


def test_the_parts_are_those_of_torch_and_their_first_holders_have_each_element_once(ranks):
    ranks.run(4, check_parts)
