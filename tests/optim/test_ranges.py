import pytest
import torch

import fp8_distopt as fd
from tests.models import mlp, train


def trace(precision):
    model = fd.convert_to_fp8(mlp())
    optimizer = fd.DistributedAdam(
        model.parameters(), model=model, bucket_cap_mb=0.005, precision=precision, kernels="torch"
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(model, optimizer, 1)
        optimizer.wait_for_params()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [event.name.removeprefix("fp8_distopt::") for event in events if "fp8_distopt::" in event.name]
    return names, [bucket.agrees for bucket in optimizer._engine.buckets]


@pytest.mark.parametrize("precision", ["full", "compact"])
def test_a_trace_names_each_buckets_phases_in_their_order(ranks, precision):
    for names, in_fp8 in ranks.run(2, trace, precision=precision):
        assert sum(in_fp8) > 1
        for number, is_fp8 in enumerate(in_fp8):
            own = f" (bucket {number})"
            cast = ["agree on scales", "recast"] if is_fp8 else []
            shared = {"vote", "all-reduce the norm", *cast}
            assert [name.removesuffix(own) for name in names if name.endswith(own) or name in shared] in [
                [
                    *start,
                    "norm",
                    "all-reduce the norm",
                    "adam",
                    *cast,
                    "all-gather",
                    "wait for weights",
                    "transpose",
                ]
                for start in (  # a full pool waits before the step does
                    ["reduce-scatter", "vote", "wait for gradients"],
                    ["reduce-scatter", "wait for gradients", "vote"],
                )
            ]
