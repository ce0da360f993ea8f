"""Training under `shard_params` is bit-equal to training under `shard_grads`."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join

import fp8_distopt as fd
from tests.models import Zoo, batch
from tests.optim.sharded.twins import Lm, assert_twins_agree, build, loss_of, tokens, train
from tests.oracle import rank
from tests.tiers import slow

RECIPES, PRESETS = [None, "current", "delayed", "blockwise", "mxfp8"], ["full", "balanced", "compact"]


def formats(cases, **options):
    for recipe, precision in cases:
        assert_twins_agree(recipe=recipe, precision=precision, **options)


def test_each_recipe_and_each_preset(ranks):
    ranks.run(2, formats, cases=list(zip(RECIPES, [*PRESETS, *PRESETS], strict=False)))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_every_recipe_with_every_preset(ranks, size):
    ranks.run(size, formats, cases=[(recipe, preset) for recipe in RECIPES for preset in PRESETS])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"muon": True}),
        (2, {"dtype": torch.bfloat16, "same_program": True}),
        (3, {"muon": True, "bucket_cap_mb": 0.03}),
        (2, {"transport": "native", "kernels": "auto"}),
        (2, {"transport": "staged", "overlap_param_sync": False}),
        (4, {"shard_size": 2}),
        (4, {"node_size": 2, "muon": True}),
        (1, {"transport": "native"}),
    ],
    ids=str,
)
def test_other_options(ranks, size, options):
    ranks.run(size, formats, cases=[("mxfp8", "compact"), (None, "full")], **options)


def kept_weights():
    assert_twins_agree(sharded={"keep_for_backward": True})
    assert_twins_agree(
        sharded={"keep_for_backward": ["blocks.1"], "keep_until_step": ["*.down", "positions"]}
    )


def test_kept_weights(ranks):
    ranks.run(2, kept_weights)


def checkpointed():
    def program(model, optimizer, reentrant):
        model.reentrant = reentrant
        return train(model, optimizer)

    assert_twins_agree(partial(program, reentrant=False), recipe="delayed")
    assert_twins_agree(
        partial(program, reentrant=True), recipe=None, sharded={"keep_for_backward": "blocks.0"}
    )


def test_activation_checkpointing(ranks):
    ranks.run(2, checkpointed)


def compiled():
    def program(model, optimizer):
        for block in model.blocks if "weight_pool" in optimizer.memory_report()["held"] else ():
            block.compile(backend="aot_eager")
        return train(model, optimizer)

    try:
        for recipe in (None, "current"):
            assert_twins_agree(program, recipe=recipe)
    finally:
        torch.compiler.reset()


@pytest.mark.slow
def test_compiled_blocks(ranks):
    ranks.run(2, compiled)


def under_autocast():
    def program(model, optimizer):
        with torch.autocast("cpu"):
            earlier = model.positions.bfloat16()
            losses = train(model, optimizer)  # the cache of casts is stale in the second step, as in torch
        return [*losses, earlier + 0, *train(model, optimizer, steps=1)]

    assert_twins_agree(program, recipe=None)


def test_autocast(ranks):
    ranks.run(2, under_autocast)


def every_kind_of_parameter():
    def program(model, optimizer):
        for step in range(2):
            model(batch(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return []

    assert_twins_agree(program, make=Zoo, bucket_cap_mb=0.01)


def test_every_kind_of_parameter(ranks):
    ranks.run(3, every_kind_of_parameter)


def different_paths(**options):
    def program(model, optimizer):
        results = []
        for step in range(3):
            for micro_batch in range(1 + (rank() == step)):
                skip = {(rank() + step + micro_batch) % 4, 3 * (rank() == 1)}
                (loss := loss_of(model, 2 * step + micro_batch, skip=skip)).backward()
                results.append(loss.detach())
            if rank() == step:
                with torch.no_grad():
                    results.append(model(tokens(9)))
            optimizer.step()
            optimizer.zero_grad()
        return results

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The pool of gradient buffers has grown")
        assert_twins_agree(program, **options)


@pytest.mark.parametrize(
    ("size", "options"),
    [(3, {"precision": "compact"}), *slow((4, {"shard_size": 2}), (2, {"transport": "native"}))],
    ids=str,
)
def test_ranks_that_take_different_paths(ranks, size, options):
    ranks.run(size, different_paths, **options)


def uneven_inputs():
    def program(model, optimizer):
        with Join([optimizer]):
            return train(model, optimizer, steps=1 + 2 * rank())

    assert_twins_agree(program)


def test_a_rank_that_has_run_out_under_join_serves_the_others(ranks):
    ranks.run(2, uneven_inputs)


class Adapted(Lm):
    def __init__(self, seed):
        super().__init__(seed)
        self.requires_grad_(False)
        self.a, self.b = nn.Parameter(torch.randn(64, 4) / 8), nn.Parameter(torch.randn(4, 64) / 8)
        self.blocks[0].register_forward_pre_hook(lambda _, args: args[0] + args[0] @ self.a @ self.b)


def frozen_base():
    def adapted(everything, bucket_cap_mb=0.004, **options):
        model = fd.convert_to_fp8(Adapted(seed=rank()), "mxfp8", frozen=True)
        params = model.parameters() if everything or "shard_grads" in options else [model.a, model.b]
        return model, fd.DistributedAdam(
            params, model=model, bucket_cap_mb=bucket_cap_mb, kernels="torch", **options
        )

    for everything in (False, True):
        assert_twins_agree(build=adapted, everything=everything)
        held = adapted(everything, 1, shard_params=True)[1].memory_report()["held"]
        whole = adapted(True, 1, shard_grads=True)[1].memory_report()["held"]
        matrices = 4 * (96 + 9) * 64 + 8 * 48 * 64
        assert matrices / 2 <= held["frozen_weights"] < 0.6 * whole["frozen_weights"]


def test_a_frozen_base_is_sharded_even_if_the_optimizer_was_not_given_it(ranks):
    ranks.run(2, frozen_base)


def regrouped():
    def partly_frozen(**options):
        model = fd.convert_to_fp8(Lm())
        for module in (model.embedding, model.blocks[1], model.blocks[2]):
            module.requires_grad_(False)
        params = [p for name, p in model.named_parameters() if not name.startswith("blocks.2")]
        return model, fd.DistributedAdam(params, model=model, bucket_cap_mb=0.02, kernels="torch", **options)

    def program(model, optimizer):
        losses = train(model, optimizer, steps=1)
        model.requires_grad_(True)
        optimizer.add_param_group({"params": list(model.blocks[2].parameters())})
        return losses + train(model, optimizer, first=1)

    assert_twins_agree(program, build=partly_frozen)


@pytest.mark.slow
def test_unfreezing_and_adding_groups(ranks):
    ranks.run(2, regrouped)


def replaced_optimizer():
    results = []
    for first, second in [(False, False), (True, False), (False, True), (True, True)]:
        model, optimizer = build("mxfp8", shard_grads=True, shard_params=first)
        train(model, optimizer, steps=1)
        del optimizer
        with torch.inference_mode():
            logits = model(tokens(7))
        options = {"model": model, "kernels": "torch", "shard_grads": True, "shard_params": second}
        optimizer = fd.DistributedAdam(model.parameters(), bucket_cap_mb=0.02, **options)
        results.append([logits, *train(model, optimizer), *model.state_dict().values()])
        assert (type(model.positions) is nn.Parameter) != second
    assert all(torch.equal(a, b) for each in results[1:] for a, b in zip(each, results[0], strict=True))


@pytest.mark.slow
def test_the_model_outlives_its_optimizer_and_takes_another(ranks):
    ranks.run(2, replaced_optimizer)
