"""The planner that gives each matrix one owner, on random models and on lopsided ones."""

import itertools
import random
from collections import Counter

import pytest

from fp8_distopt.layout import CHUNK, ParamSpec
from fp8_distopt.owners import OwnerLoads, Stack, plan_owned_buckets


def flops_of(rows, columns):
    short, long = sorted((rows, columns))
    return 4 * short * short * long + 2 * short**3


def planned(shapes, ranks, cap=2**40, replicas=1, loads=None, keys=None):
    """`shapes` are (matrices, rows, columns), in order of arrival. An element takes one byte."""
    specs = [ParamSpec(n * r * c, key, 1) for (n, r, c), key in zip(shapes, keys or "a" * 999, strict=False)]
    stacks = {index: Stack(n, n * flops_of(r, c)) for index, (n, r, c) in enumerate(shapes)}
    return plan_owned_buckets(specs, stacks, ranks, cap, replicas, loads or OwnerLoads())


def owners_of(plans, shapes):
    """Return the owner of each matrix by its (parameter, number). Exactly one shard must hold all of it."""
    owners = {}
    for plan in plans:
        shards = [(rank, plan.shard(rank)) for rank in range(plan.ranks) if plan.own_numel(rank)]
        for at in plan.placements:
            count, rows, columns = shapes[at.index]
            for number in range(count if at.numel else 0):
                start = at.offset + number * rows * columns
                found = [rank for rank, s in shards if s.start <= start and start + rows * columns <= s.stop]
                (owners[at.index, number],) = found
    return owners


def work_by_rank(plans, shapes):
    work = Counter()
    for (index, _), rank in owners_of(plans, shapes).items():
        work[rank] += flops_of(*shapes[index][1:])
    return work


@pytest.mark.parametrize("seed", range(6))
def test_random_models_are_laid_out_whole_and_within_the_cap(seed):
    generator = random.Random(seed)
    for _ in range(40):
        sides = [0, 1, 7, 16, 32, 48, 100, 256]
        shapes = [
            (generator.choice([1, 1, 1, 0, 3, 8]), generator.choice(sides), generator.choice(sides))
            for _ in range(generator.randint(1, 30))
        ]
        ranks, replicas = generator.choice([2, 3, 8, 64]), generator.choice([1, 1, 2, 3])
        cap, keys = generator.choice([1, 5000, 10**5, 10**9]), generator.choices("ab", k=len(shapes))
        plans = planned(shapes, ranks, cap, replicas, keys=keys)

        assert sorted(at.index for plan in plans for at in plan.placements) == list(range(len(shapes)))
        assert len(owners_of(plans, shapes)) == sum(n for n, r, c in shapes if r * c)
        for plan in plans:
            sizes, members = [plan.own_numel(rank) for rank in range(ranks)], plan.placements
            assert all(size % (CHUNK * replicas) == 0 for size in sizes)
            assert sum(sizes) == plan.numel > 0 and max(sizes) == plan.shard_numel
            starts = itertools.accumulate(sizes, initial=0)
            assert all(
                plan.shard(r).start == start for r, start in enumerate(starts) if r < ranks and sizes[r]
            )
            assert all(at.offset % CHUNK == 0 and keys[at.index] == plan.key for at in members)
            assert all(gap.start <= gap.stop for gap in plan.gaps())
            used = [at.numel for at in members if at.numel]
            assert len(used) <= 1 or sum(used) <= cap
            assert plan.numel - sum(used) <= CHUNK * replicas * len(members)
            for rank in range(ranks):
                assert sum(count for _, _, count in plan.chunk_runs(rank)) * CHUNK == sizes[rank]


@pytest.mark.parametrize("seed", range(3))
def test_no_rank_exceeds_the_mean_by_more_than_one_matrix(seed):
    generator = random.Random(seed)
    shapes = [(1, *generator.choices([64, 128, 512], k=2)) for _ in range(100)]
    flops, numel = [flops_of(r, c) for _, r, c in shapes], [r * c for _, r, c in shapes]
    weights = [f / sum(flops) + n / sum(numel) for f, n in zip(flops, numel, strict=True)]
    for ranks in (2, 7, 32):
        loads = Counter()
        for (index, _), rank in owners_of(planned(shapes, ranks, cap=10**5), shapes).items():
            loads[rank] += weights[index]
        assert max(loads.values()) <= 2 / ranks + max(weights)


@pytest.mark.parametrize(("ranks", "owners"), [(2, 2), (3, 3), (8, 8), (100, 8)])
def test_stacked_experts_spread_over_the_ranks(ranks, owners):
    shapes = [(8, 32, 64)]
    counts = Counter(owners_of(planned(shapes, ranks), shapes).values())
    assert len(counts) == owners and max(counts.values()) == -(-8 // ranks)


def test_ranks_that_outnumber_the_matrices_add_no_padding():
    shapes = [(1, 64, 64)] * 5
    plans = planned(shapes, 16384)
    assert len(set(owners_of(plans, shapes).values())) == 5
    assert sum(plan.numel for plan in plans) == 5 * 64 * 64


def test_a_giant_matrix_has_its_rank_and_its_bucket_to_itself():
    shapes = [(1, 64, 64)] * 6 + [(1, 4096, 4096)] + [(1, 64, 64)] * 6
    plans = planned(shapes, 4, cap=10**5)
    counts = Counter(owners_of(plans, shapes).values())
    assert counts.pop(owners_of(plans, shapes)[6, 0]) == 1 and set(counts.values()) == {4}
    assert sorted(plan.numel for plan in plans) == [6 * 64 * 64, 6 * 64 * 64, 4096 * 4096]


def test_engines_that_share_their_loads_balance_as_one():
    shapes, loads = [(1, 64, 256), (1, 64, 64)], OwnerLoads()
    shared = sum((work_by_rank(planned(shapes, 4, loads=loads), shapes) for _ in range(8)), Counter())
    apart = sum((work_by_rank(planned(shapes, 4), shapes) for _ in range(8)), Counter())
    assert len(apart) == 2 and len(shared) == 4
    assert shared[loads.slowest()] == max(shared.values()) <= 1.2 * shared.total() / 4
