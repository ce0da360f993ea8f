"""The ranges that a `torch.profiler` trace shows for one step."""

from collections import defaultdict
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.profiler import record_function

import fp8_distopt as fd
from fp8_distopt.comm.control import GlooControlGroup
from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.kernels import reference
from tests.models import mlp, train

RANGE, WORK = "fp8_distopt::", "work::"
KERNELS = ["encode_wire", "sum_wire", "sum_squares", "adam", "recast", "transpose"]
# Whether each bucket holds FP8 weights, in the order of backward.
FP8_BUCKETS = {"full": [False, True, True, False, True], "compact": [True, False, True]}


def marked(name, function):
    """Return `function`, with each call shown in the trace as a piece of work."""

    def call(*arguments, **keywords):
        with record_function(WORK + name):
            return function(*arguments, **keywords)

    return call


def marked_collective(name, collective):
    """As `marked`, and the wait for the collective is a second piece of work."""
    launch = marked(f"launch {name}", collective)
    return lambda *arguments: SimpleNamespace(wait=marked(f"await {name}", launch(*arguments).wait))


def trace(precision):
    """Return the names of the ranges in order, and the work inside each. Work outside all is under None."""
    transport = NativeTransport(dist.group.WORLD)
    transport.reduce_scatter = marked_collective("reduction", transport.reduce_scatter)
    transport.all_to_all = marked_collective("reduction", transport.all_to_all)
    transport.all_gather = marked_collective("gather", transport.all_gather)
    transport.all_reduce = marked("all-reduce", transport.all_reduce)
    spied = [(reference, name) for name in KERNELS] + [(GlooControlGroup, "all_reduce_max")]
    with ExitStack() as stack:
        model = fd.convert_to_fp8(mlp())
        for owner, name in spied:
            stack.enter_context(mock.patch.object(owner, name, marked(name, getattr(owner, name))))
        options = {"bucket_cap_mb": 0.005, "precision": precision, "kernels": "torch", "transport": transport}
        optimizer = fd.DistributedAdam(model.parameters(), model=model, **options)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train(model, optimizer, 1)
            optimizer.wait_for_params()

    names, work = [], defaultdict(list)
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.name.startswith(RANGE):
            names.append(event.name.removeprefix(RANGE))
        elif event.name.startswith(WORK):
            work[enclosing_range(event)].append(event.name.removeprefix(WORK))
    return names, dict(work)


def enclosing_range(event):
    while event is not None and not event.name.startswith(RANGE):
        event = event.cpu_parent
    return event and event.name.removeprefix(RANGE)


def expected_work(precision):
    narrow_wire = precision == "compact"
    work = {"rendezvous": ["all_reduce_max"], "all-reduce the norm": ["all-reduce"]}
    work["agree on scales"] = ["all-reduce"]
    for number, is_fp8 in enumerate(FP8_BUCKETS[precision]):
        own = {
            "reduce-scatter": ["encode_wire"] * narrow_wire + ["launch reduction"],
            "wait for gradients": ["await reduction"] + ["sum_wire"] * narrow_wire,
            "norm": ["sum_squares"],
            "adam": ["adam"],
            "all-gather": ["launch gather"],
            "wait for weights": ["await gather"],
        }
        own |= {"recast": ["recast"], "transpose": ["transpose"]} if is_fp8 else {}
        work |= {f"{name} (bucket {number})": pieces for name, pieces in own.items()}
    return work


@pytest.mark.parametrize("precision", FP8_BUCKETS)
def test_each_buckets_ranges_come_in_order_and_enclose_their_work(ranks, precision):
    for names, work in ranks.run(2, trace, precision=precision):
        assert work == expected_work(precision)
        assert sum(name.startswith("recast") for name in names) > 1
        for number, is_fp8 in enumerate(FP8_BUCKETS[precision]):
            own = f" (bucket {number})"
            cast = ["agree on scales", "recast"] if is_fp8 else []
            shared = {"rendezvous", "all-reduce the norm", *cast}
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
                    ["reduce-scatter", "rendezvous", "wait for gradients"],
                    ["reduce-scatter", "wait for gradients", "rendezvous"],
                )
            ]
