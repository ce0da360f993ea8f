"""A plain `load_state_dict()` leaves no whole weight on a rank, and can still be undone."""

import copy
import dataclasses
from functools import partial

import pytest
import torch

from tests.optim.sharded.twins import Lm, assert_twins_agree, tokens, train
from tests.oracle import assert_same_snapshots, snapshot
from tests.tiers import slow


def tensors_in(record):
    if isinstance(record, torch.Tensor):
        yield record
    elif isinstance(record, tuple) or dataclasses.is_dataclass(record):
        for part in record if isinstance(record, tuple) else vars(record).values():
            yield from tensors_in(part)


def assert_nothing_whole(model):
    weights = [param for param in model.parameters() if hasattr(param, "fp8")]
    assert any(weight.fp8.edit for weight in weights)
    for weight in (weight for weight in weights if weight.fp8.place is not None):
        for kept in tensors_in(weight.fp8.edit):
            assert kept.shape != weight.shape, f"{kept.dtype} of {kept.shape}"


def swaps(model, optimizer):
    """Load other weights, an earlier state, and one that is computed from the present state."""
    other = Lm(seed=1, depth=1).state_dict()
    model.load_state_dict(other)
    assert_nothing_whole(model)
    earlier = copy.deepcopy(model.state_dict())
    results = train(model, optimizer, steps=1, micro_batches=1)
    present, before = copy.deepcopy(model.state_dict()), snapshot(model, optimizer)
    scaled = {name: values * 0.99 for name, values in present.items()}
    for loads in ([scaled], [earlier], [earlier, other, earlier]):
        for state in loads:
            model.load_state_dict(state)
            if state is not scaled:  # which is an edit, and so stays unrounded
                assert_nothing_whole(model)
            with torch.no_grad():
                results.append(model(tokens(3)))
        results.append(copy.deepcopy(model)(tokens(3)).detach())
        model.load_state_dict(present)
        assert_same_snapshots(snapshot(model, optimizer), before)
    model.load_state_dict(earlier)
    return results + train(model, optimizer, steps=1, first=1, micro_batches=1)


def swaps_in_twins(**options):
    assert_twins_agree(swaps, make=partial(Lm, depth=1), **options)


@pytest.mark.parametrize(
    "options",
    [
        *slow({"recipe": "current", "precision": "compact"}),
        *slow({"recipe": "mxfp8"}),
        *slow({"recipe": "blockwise", "dtype": torch.bfloat16}),
    ],
    ids=lambda options: options["recipe"],
)
def test_a_load_keeps_nothing_whole_and_swapping_back_restores_the_masters(ranks, options):
    ranks.run(2, swaps_in_twins, **options)
