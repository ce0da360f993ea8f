"""What training loops do around a schedule: accumulating, evaluating, clipping, scaling, tying, freezing."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.utils.checkpoint import checkpoint

import fp8_distopt as fd
from tests.internals import buckets
from tests.optim.parallel.pipelines import (
    MAX_NORM,
    MICROBATCHES,
    ROWS,
    WIDTH,
    Block,
    Pipeline,
    Reference,
    counted_elements,
    groups,
    whole_model,
)
from tests.tiers import slow

MODES = [{}, {"shard_grads": True}]


@contextlib.contextmanager
def _no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="fp8_distopt")
        yield


def _compare(name, make, options, **settings):
    pipeline, reference = Pipeline(name, make(), **settings), Reference(make())
    optimizer = pipeline.optimizer(**options)
    for step in range(2):
        pipeline.run(step)
        optimizer.step()
        pipeline.modules.zero_grad()
        reference.step(step, divisor=MICROBATCHES if settings.get("scale_grads", True) else 1)
        reference.check(pipeline, optimizer)


def accumulation():
    """Each `schedule.step` divides all that has gathered, as it does for any optimizer."""
    reference = Reference(whole_model())
    reference.step(0, 1)
    for options, is_held_back in (({}, False), ({}, True), (MODES[1], False), ({"shard_size": 1}, False)):
        pipeline = Pipeline("ZBVZeroBubble", whole_model())
        optimizer = pipeline.optimizer(**options)
        with counted_elements() as counts:
            with optimizer.no_sync() if is_held_back else contextlib.nullcontext():
                pipeline.run(0)
            pipeline.run(1)
            optimizer.step()
        once = sum(bucket.plan.numel for bucket in buckets(optimizer))
        assert options or counts["reduce_scatter"] == once * (1 if is_held_back else 2)
        reference.check(pipeline, optimizer)


def evaluation_and_discarded_gradients():
    pipeline = Pipeline("InterleavedZeroBubble", whole_model("delayed"))
    optimizer, reference = pipeline.optimizer(), Reference(whole_model("delayed"), fd.DistributedAdam)
    for step, clear in enumerate(
        (pipeline.modules.zero_grad, lambda: optimizer.zero_grad(set_to_none=False))
    ):
        pipeline.run(5)
        clear()
        pipeline.run(2, "eval")  # larger inputs, and the shapes are inferred anew
        pipeline.run(step)
        optimizer.step()
        reference.step(step)
    pipeline.run(2, "eval")  # which divides the gradients that the step has consumed
    pipeline.run(3)
    optimizer.step()
    reference.step(3)
    reference.check(pipeline, optimizer)


def clipping_by_hand_with_an_optimizer_for_each_stage():
    for options in MODES:
        pipeline, reference = Pipeline("DualPipeV", whole_model()), Reference(whole_model())
        options = options | {"pipeline_group": None, "max_grad_norm": None}
        optimizers = [pipeline.optimizer(model=module, **options) for module in pipeline.modules]
        params = list(pipeline.modules.parameters())
        with _no_warning():
            pipeline.run(0)
            dist.all_reduce(
                total := nn.utils.get_total_norm([p.grad for p in params]) ** 2, group=pipeline.pp
            )
            nn.utils.clip_grads_with_norm_(params, MAX_NORM, total.sqrt())
            for optimizer in optimizers:
                optimizer.step()
        reference.step(0)
        torch.testing.assert_close(total.sqrt(), reference.norm)
        reference.check(pipeline, *optimizers, norm=False)


def clipping_by_part_of_the_norm_warns():
    pipeline = Pipeline("Interleaved1F1B", whole_model())
    optimizer = pipeline.optimizer(pipeline_group=None)
    pipeline.run(0)
    with pytest.warns(UserWarning, match="clip_grad_norm_ sees only"):
        nn.utils.clip_grad_norm_(pipeline.modules.parameters(), 1.0)
    with pytest.warns(UserWarning, match="Pass pipeline_group="):
        optimizer.step()
    optimizers = [pipeline.optimizer(model=module) for module in pipeline.modules]
    pipeline.run(1)
    for optimizer in optimizers:
        with pytest.warns(UserWarning, match="Give one optimizer all"):
            optimizer.step()


def loss_scaling():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    scaler.scale(torch.zeros(()))  # it makes its scale at the first call, which only the last stage has
    pipeline = Pipeline("InterleavedZeroBubble", whole_model(), lambda *pair: scaler.scale(F.mse_loss(*pair)))
    optimizer, reference = pipeline.optimizer(), Reference(whole_model())
    for step in range(3):
        bias = pipeline.modules[0][0].up.bias
        factor = torch.inf if step == 1 and pipeline.is_first else 1
        with bias.register_hook(lambda grad, factor=factor: grad * factor):
            pipeline.run(step)
        if step == 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    reference.step(0)
    reference.step(2)
    reference.check(pipeline, optimizer)
    assert scaler.get_scale() == 2.0**9


def weights_tied_across_the_stages_of_a_rank():
    def make():
        model = whole_model()
        model[3].up.weight = model[0].up.weight
        return model

    for options in MODES:  # with scale_grads, torch would divide that gradient once for each stage
        _compare("ZBVZeroBubble", make, options, scale_grads=False)


def frozen_stages():
    def make(frozen):
        model = whole_model()
        for number in frozen:
            model[number].requires_grad_(False)
        return model

    _compare("1F1B", lambda: make([2, 3]), {})
    _compare("1F1B", lambda: make([0, 1]), {})
    _compare("InterleavedZeroBubble", lambda: make([2]), MODES[1])


def unfreezing():
    models = [whole_model(), whole_model()]
    pipeline, reference = Pipeline("InterleavedZeroBubble", models[0]), Reference(models[1])
    models[0][2].up.requires_grad_(False)
    optimizer = pipeline.optimizer()
    models[0][2].up.requires_grad_(True)
    pipeline.run(0)
    optimizer.step()
    reference.step(0)
    reference.check(pipeline, optimizer)


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def activation_checkpointing():
    _compare("ZBVZeroBubble", lambda: whole_model(block=Checkpointed), {})
    _compare("1F1B", lambda: whole_model(block=Checkpointed), MODES[1])


class Routed(Block):
    """Skips its layers for some micro-batches, so that the replicas use different parameters."""

    def forward(self, x):
        return super().forward(x) if x[0, 0] > 0 else self.norm(x)


class Skipped(Block):
    """On the second replica it uses no parameter, so that rank sees nothing of this stage's backward."""

    replica = 0

    def forward(self, x):
        return x.tanh() if self.replica else super().forward(x)


def replicas_that_use_different_parameters():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The pool")
        for options in MODES:
            _compare("InterleavedZeroBubble", lambda: whole_model(block=Routed), options)


def a_stage_that_one_replica_skips():
    def make():
        model = whole_model()
        model[2].__class__, model[2].replica = Skipped, groups()[1].rank()
        return model

    _compare("Interleaved1F1B", make, {})


def stages_made_by_the_tracer():
    def trace(model):
        split = {"2": pipelining.SplitPoint.BEGINNING}
        return pipelining.pipeline(model, (torch.zeros(ROWS, WIDTH),), split_spec=split)

    with pytest.raises(RuntimeError) as error:
        trace(whole_model("current"))
    assert "Trace the plain model" in f"{error.value} {error.value.__cause__}"
    pp, _, _ = groups()
    for recipe, kind in ((None, None), ("current", fd.DistributedAdam)):
        pipeline = Pipeline("GPipe", whole_model())
        pipe = trace(whole_model())
        pipeline.model = pipeline.modules = pipe.get_stage_module(pp.rank())
        if recipe:
            fd.convert_to_fp8(pipeline.modules, recipe)
        stage = pipe.build_stage(pp.rank(), torch.device("cpu"), pp)
        pipeline.schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, F.mse_loss)
        optimizer, reference = pipeline.optimizer(), Reference(whole_model(recipe), kind)
        for step in range(2):
            pipeline.run(step)
            optimizer.step()
            reference.step(step)
        reference.check(pipeline, optimizer)


@pytest.mark.parametrize(
    "case",
    [
        clipping_by_part_of_the_norm_warns,
        *slow(
            accumulation,
            evaluation_and_discarded_gradients,
            clipping_by_hand_with_an_optimizer_for_each_stage,
            loss_scaling,
            weights_tied_across_the_stages_of_a_rank,
            frozen_stages,
            unfreezing,
            activation_checkpointing,
            replicas_that_use_different_parameters,
            a_stage_that_one_replica_skips,
            stages_made_by_the_tracer,
        ),
    ],
)
def test_a_loop_gives_the_results_of_one_process(ranks, case):
    ranks.run(4, case)
