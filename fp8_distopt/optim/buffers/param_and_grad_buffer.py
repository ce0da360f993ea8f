"""All the buckets and pools of one engine on one rank. Built on the meta device, it is a memory plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from fp8_distopt import layout
from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.user_buffers import Allocator
from fp8_distopt.optim.buffers.bucket import Bucket
from fp8_distopt.optim.buffers.param_table import ParamInfo, ParamTable
from fp8_distopt.optim.buffers.pool import POOL_SIZE, SharedPools
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.optim.buffers.wire import WirePlan, plan_wire
from fp8_distopt.owners import OwnerLoads, Stack, plan_owned_buckets
from fp8_distopt.runtime import allocation, devices

_FLOOR_MB_ALONE = 128.0  # one rank has nothing to overlap, and each bucket costs time in Python


@dataclass(frozen=True)
class Sharding:
    """The state is split into `shards` parts and held `replicas` times. This rank has part `rank`."""

    rank: int
    shards: int
    replicas: int
    communicates: bool  # there are several shards, or one rank was asked to use its process group
    shard_grads: bool
    node_size: int = 1  # how many of the shards are on one node, if they are reduced in two levels
    replica_node_size: int = 1  # the same for the replicas of one shard
    shard_params: bool = False

    @property
    def shard_levels(self) -> tuple[int, ...]:
        """The number of ranks in each level of a reduce-scatter."""
        return _levels(self.shards, self.node_size)

    @property
    def replica_levels(self) -> tuple[int, ...]:
        return _levels(self.replicas, self.replica_node_size)


def _levels(ranks: int, node_size: int) -> tuple[int, ...]:
    return (node_size, ranks // node_size) if 1 < node_size < ranks else (ranks,)


def bucket_cap_bytes(
    table: ParamTable, sharding: Sharding, cap_mb: float | None, grad_bytes: int, device: torch.device
) -> int:
    """Return the most bytes of gradients that a bucket of several parameters holds."""
    floor_mb = devices.smallest_default_bucket_mb(device, sharding.shards)
    is_alone = not sharding.communicates and sharding.replicas == 1
    if is_alone and not any(info.matrices for info in table):  # Muon's scratch space grows with a bucket
        floor_mb = max(floor_mb, _FLOOR_MB_ALONE)
    cap = (cap_mb or layout.default_bucket_cap_mb(sharding.shards, floor_mb, grad_bytes)) * layout.MIB
    return max(1, int(min(cap, 2**62)))  # the cap may be infinite


def plan_buckets(
    table: ParamTable, sharding: Sharding, cap: int, is_default: bool, loads: OwnerLoads
) -> list[layout.BucketPlan]:
    """Assign the parameters to buckets. Trainable ones come first. Only `shard_params` shards the others."""
    specs = [
        layout.ParamSpec(i.planned_numel, i.key, i.key.formats.grad.dtype.itemsize if i.key.formats else 4)
        for i in table
    ]
    stacks = {
        info.index: _stack(info) for info in table.bucket_order if info.matrices and sharding.shards > 1
    }
    trainable = [info.index for info in table.bucket_order if info.has_state and info.index not in stacks]
    frozen = [info.index for info in table.bucket_order if not info.has_state]
    # Under shard_grads only the weights are padded, and larger buckets would cost more in the pool.
    stretch = is_default and not sharding.shard_grads
    plans = layout.plan_buckets(specs, trainable, sharding.shards, cap, sharding.replicas, stretch)
    if stacks:
        plans += plan_owned_buckets(specs, stacks, sharding.shards, cap, sharding.replicas, loads)
        arrival = {info.index: position for position, info in enumerate(table.bucket_order)}
        plans.sort(key=lambda plan: max(arrival[placement.index] for placement in plan.placements))
    plans += layout.plan_buckets(specs, frozen, sharding.shards if sharding.shard_params else 1, cap)
    return [_fitted(plan, table) for plan in plans]


def _fitted(plan: layout.BucketPlan, table: ParamTable) -> layout.BucketPlan:
    """Make padding of the room that a DTensor's smaller shard leaves."""
    placements = (replace(each, numel=table[each.index].param.numel()) for each in plan.placements)
    return replace(plan, placements=tuple(placements))


def _stack(info: ParamInfo) -> Stack:
    """Stacked matrices can have different owners only if each lies in one range of the bucket."""
    assert info.matrices is not None
    count = info.matrices.count
    return Stack(
        count if info.is_row_major and not info.matrices.is_gathered else 1, count * info.matrices.flops
    )


class ParamAndGradBuffer:
    """Unlike Megatron's, it is one allocation per bucket: see `Bucket.grads` and `WeightStorage.buffer`.

    With a `mesh`, building it is collective, and moves the parameters in. `sent` allocates the gradients.
    """

    def __init__(
        self,
        table: ParamTable,
        sharding: Sharding,
        plans: Sequence[layout.BucketPlan],
        cap_bytes: int,
        make_storage: Callable[[layout.BucketPlan], WeightStorage],
        mesh: Mesh | None,
        sent: Allocator,
        pools: SharedPools,
        loads: OwnerLoads,
    ) -> None:
        self.table, self.sharding, device = table, sharding, table.device
        self.loads = loads
        self.cap_bytes = cap_bytes  # in the gradients' dtype; see `layout.plan_buckets` for larger buckets
        self.buckets: list[Bucket] = []
        self.frozen: list[WeightStorage] = []
        for plan in plans:
            weights, shard = make_storage(plan), None
            if weights.key.formats is None:
                self.frozen.append(weights)
            else:
                shard_grads = sharding.shard_grads and not weights.key.bucket_group.deferred
                self.buckets.append(Bucket(weights, len(self.buckets), shard_grads, sent))
                shard = self.buckets[-1].shard
            if mesh is not None:
                weights.pack(mesh, shard)
            allocation.release_freed(device, weights.buffer.nbytes)

        self._bucket_of = {index: bucket for bucket in self.buckets for index in bucket.members}
        pooled = [b.plan.numel * b.formats.grad.dtype.itemsize for b in self.buckets if b.grads is None]
        self.wire_plans = [self._plan_wire(bucket) for bucket in self.buckets]
        self.replica_wire_plans = [self._plan_replicas(b, b.plan.own_numel(b.rank)) for b in self.buckets]
        on_wire = [size for bucket in self.buckets for size in self._wire_requests(bucket)]
        self.grad_pool, self.wire_pool = pools.join(pooled, on_wire, cap_bytes, device)
        self.steps = torch.zeros(len(table), dtype=torch.int64, device=device)
        has_fp64 = any(bucket.formats.arithmetic == torch.float64 for bucket in self.buckets)
        sizes = [len(bucket.shard.param_ids) for bucket in self.buckets]
        # The sum of squared gradients of each chunk of this rank's shards.
        squares = self.steps.new_zeros(sum(sizes), dtype=torch.float64 if has_fp64 else torch.float32)
        self.chunk_squares, self.squares_by_bucket = squares, squares.split(sizes) if sizes else ()

    @property
    def storages(self) -> list[WeightStorage]:
        """Those of the trainable buckets, and then of the frozen ones."""
        return [*(bucket.weights for bucket in self.buckets), *self.frozen]

    def locate(self, index: int) -> tuple[Bucket, layout.Fragment]:
        """Return the bucket of a trainable parameter, and the fragment of it in this rank's shard."""
        bucket = self._bucket_of[index]
        return bucket, bucket.plan.fragment(bucket.members[index][1], bucket.rank)

    def _plan_wire(self, bucket: Bucket) -> WirePlan:
        sharding, plan = self.sharding, bucket.plan
        if not sharding.communicates:
            return WirePlan()
        return plan_wire(bucket.formats, plan.numel, sharding.shard_levels, self.cap_bytes, plan.sizes)

    def _plan_replicas(self, bucket: Bucket, shard_numel: int) -> WirePlan:
        if self.sharding.replicas == 1 or not shard_numel:
            return WirePlan()
        return plan_wire(bucket.formats, shard_numel, self.sharding.replica_levels, self.cap_bytes)

    def _wire_requests(self, bucket: Bucket) -> list[int]:
        """Return the size of each scratch buffer that one round leases for a bucket, on any rank.

        With `nccl_ub`, all ranks must allocate the same buffers.
        """
        plan, sizes = self.wire_plans[bucket.number], bucket.plan.sizes
        shards = {bucket.plan.shard_numel} if sizes is None else set(sizes.by_owner.values())
        replicas = max(self._plan_replicas(bucket, numel).nbytes for numel in shards)
        return [plan.nbytes] * min(plan.slices, POOL_SIZE) + [replicas]
