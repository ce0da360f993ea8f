import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8_distopt.layout import CHUNK, ParamSpec, default_bucket_cap_mb, plan_buckets

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@st.composite
def plans(draw):
    sizes = st.one_of(st.integers(0, 3000), st.sampled_from([0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 4 * CHUNK]))
    specs = draw(st.lists(st.builds(ParamSpec, sizes, st.sampled_from("abc"), st.just(4)), max_size=15))
    order = draw(st.permutations(range(len(specs))))
    ranks, cap = draw(st.integers(1, 9)), draw(st.floats(1, 30_000))
    return specs, order, ranks, cap, plan_buckets(specs, order, ranks, cap)


@seeded
@given(plans())
def test_every_parameter_has_its_own_aligned_place_among_those_of_its_key(plan):
    specs, _, _, _, buckets = plan
    assert sorted(p.index for bucket in buckets for p in bucket.placements) == list(range(len(specs)))
    for bucket in buckets:
        end = 0
        for placement in bucket.placements:
            assert (placement.numel, bucket.key) == (
                specs[placement.index].numel,
                specs[placement.index].key,
            )
            assert placement.offset % CHUNK == 0
            assert end <= placement.offset < end + CHUNK
            end = placement.offset + placement.numel
        assert bucket.shard_numel % CHUNK == 0
        assert end <= bucket.numel <= end + CHUNK * bucket.ranks


@seeded
@given(plans())
def test_fragments_and_chunk_runs_agree_with_an_element_by_element_map(plan):
    _, _, ranks, _, buckets = plan
    for bucket in buckets:
        cells = [None] * bucket.numel
        for placement in bucket.placements:
            cells[placement.span] = [(placement.index, element) for element in range(placement.numel)]
        shards = [cells[bucket.shard(rank)] for rank in range(ranks)]
        for placement in bucket.placements:
            fragments = [bucket.fragment(placement, rank) for rank in range(ranks)]
            assert sum(fragment.numel for fragment in fragments) == placement.numel
            for shard, fragment in zip(shards, fragments, strict=True):
                assert shard[fragment.in_shard] == cells[placement.span][fragment.in_param]
        for rank, shard in enumerate(shards):
            runs = [(index, first) for index, first, count in bucket.chunk_runs(rank) for _ in range(count)]
            assert len(runs) * CHUNK == len(shard)
            for i, cell in enumerate(shard):
                index, first = runs[i // CHUNK]
                assert cell in (None, (index, i - first * CHUNK))
        assert sum(gap.stop - gap.start for gap in bucket.gaps()) == cells.count(None)


@seeded
@given(plans())
def test_buckets_respect_the_cap_and_come_in_the_order_they_fill(plan):
    _, order, _, cap, buckets = plan
    for bucket in buckets:
        if sum(placement.numel > 0 for placement in bucket.placements) > 1:
            assert bucket.placements[-1].span.stop * 4 <= cap
    filled_at = [max(order.index(p.index) for p in bucket.placements) for bucket in buckets]
    assert filled_at == sorted(filled_at)


def test_a_bucket_is_filled_before_the_next_is_opened():
    buckets = plan_buckets([ParamSpec(CHUNK, "a", 4)] * 7, range(7), ranks=1, cap_bytes=3 * CHUNK * 4)
    assert [len(bucket.placements) for bucket in buckets] == [3, 3, 1]


def test_the_default_cap_grows_with_the_rank_count_up_to_a_share_of_the_model():
    caps = [default_bucket_cap_mb(ranks, 16, grad_bytes=192 * 2**30) for ranks in (2, 64, 256, 16384)]
    assert caps == [16, 256, 1024, 1024]
    assert default_bucket_cap_mb(16384, 16, grad_bytes=2**20) == 16


def test_a_bucket_that_may_stretch_keeps_its_padding_small():
    specs, multiple = [ParamSpec(19 * CHUNK * 100, "a", 2)] * 200, CHUNK * 1000
    for stretch, padding in ((False, 0.05), (True, 1 / 64)):
        buckets = plan_buckets(specs, range(200), 1000, cap_bytes=4 * multiple, stretch=stretch)
        share = 1 - sum(spec.numel for spec in specs) / sum(bucket.numel for bucket in buckets)
        assert share <= padding if stretch else share == pytest.approx(padding)
