"""A model that gets its values from `init_fn` is bit-equal to the same model built whole."""

import gc
import weakref

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from tests.optim.sharded.twins import Block, Lm, train
from tests.oracle import assert_same_bits, assert_same_snapshots, rank, snapshot
from tests.tiers import slow


class Model(Lm):
    """It adds a tied head, a weight in another memory order, and buffers of each kind."""

    def __init__(self):
        super().__init__(depth=3)
        self.head = nn.Linear(*reversed(self.embedding.weight.shape), bias=False)
        self.head.weight = self.embedding.weight
        self.positions = nn.Parameter(torch.empty(self.positions.shape[::-1]).t())
        self.statistics = nn.BatchNorm1d(5).requires_grad_(False)
        self.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool), persistent=False)


def init_fn(module):
    """Parents return to their children's weights, and values are written in each usual way."""
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    if isinstance(module, Block):
        module.down.weight.data.mul_(0.3)
        module.up.weight.data = torch.randn(module.up.weight.shape).to(module.up.weight.dtype) / 9
        module.up.weight.data[:5] += module.down.weight.t()[:5]
    if isinstance(module, Model):
        nn.init.trunc_normal_(module.positions, std=0.5, a=-0.6, b=0.6)
        nn.init.orthogonal_(wide := torch.empty(module.blocks[0].down.weight.shape))
        module.blocks[0].down.weight.data.copy_(wide)
        module.mask = torch.ones(3, 3, dtype=torch.bool).tril()


def optimizer_for(model, muon=False, **options):
    options = {"lr": 0.01, "model": model, "bucket_cap_mb": 0.004, "kernels": "torch"} | options
    params = [param for param in model.parameters() if param.requires_grad or options.get("all_params")]
    options.pop("all_params", None)
    return (
        fd.DistributedMuon(params, ns_dtype=torch.float32, **options)
        if muon
        else fd.DistributedAdam(params, **options)
    )


def prepared(model, recipe, frozen=False):
    for block in model.blocks[:2] if frozen else ():
        block.requires_grad_(False)
    if recipe is not None:
        fd.convert_to_fp8(model, recipe)
        fd.convert_to_fp8(model, recipe, frozen=frozen)
    return model


def on_meta(recipe=None, dtype=None, frozen=False):
    with torch.device("meta"):
        return prepared(Model().to(dtype), recipe, frozen)


def whole(recipe=None, dtype=None, frozen=False):
    """Return the model of rank 0. The generator is left as after this rank's own, different draws."""
    models = Model().to(dtype), Model().to(dtype)
    for model, seed in zip(models, (7, 7 + rank()), strict=True):
        torch.manual_seed(seed)
        model.apply(init_fn)
    return prepared(models[0], recipe, frozen)


def results(model, optimizer):
    """The state before and after training, the losses, and what a dropout would draw."""
    draw, buffers = torch.rand(3), [buffer.clone() for buffer in model.buffers()]
    return (
        snapshot(model, optimizer),
        [draw, *buffers, *train(model, optimizer, 1)],
        snapshot(model, optimizer),
    )


def assert_same_results(actual, expected):
    assert_same_snapshots(actual[0], expected[0])
    for ours, theirs in zip(actual[1], expected[1], strict=True):
        assert_same_bits(ours, theirs)
    assert_same_snapshots(actual[2], expected[2])


def split(case):
    """Return the keywords for the model, and those for the optimizer."""
    options = dict(case)
    return {key: options.pop(key) for key in ("recipe", "dtype", "frozen") if key in options}, options


def matches_whole(cases, device="cpu"):
    for shape, options in map(split, cases):
        model = whole(**shape)
        expected = results(model, optimizer_for(model, **options))
        model = on_meta(**shape)
        params = list(model.parameters())
        torch.manual_seed(7 + rank())
        optimizer = optimizer_for(model, init_fn=init_fn, device=device, **options)
        assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
        assert model.head.weight is model.embedding.weight and not model.positions.is_contiguous()
        assert_same_results(results(model, optimizer), expected)


SHARDED = {"shard_params": True, "precision": "compact"}
CASES = [
    {"recipe": "current", "frozen": True, **SHARDED},
    {"recipe": "mxfp8", "dtype": torch.bfloat16, "frozen": True, "muon": True},
]
MORE_CASES = [
    {},
    {"shard_params": True, "bucket_cap_mb": 10, "frozen": True, "all_params": True},
    {"recipe": "delayed", "frozen": True, "all_params": True, "shard_grads": True},
    {"recipe": "blockwise", "muon": True, **SHARDED},
    {"recipe": "mxfp8", "dtype": torch.bfloat16, "keep_until_step": "blocks.1", **SHARDED},
]


@pytest.mark.parametrize(
    ("size", "cases"),
    [
        (2, CASES),
        *slow((3, CASES + MORE_CASES), (1, CASES), (4, [case | {"shard_size": 2} for case in CASES])),
    ],
)
def test_it_equals_the_model_built_whole(ranks, size, cases):
    ranks.run(size, matches_whole, cases=cases)


def then(extra):
    def both(module):
        init_fn(module)
        if isinstance(module, Model):
            extra(module)

    return both


def skipping(kind, instead=lambda module: None):
    return lambda module: instead(module) if type(module).__name__.endswith(kind) else init_fn(module)


def fails_on_rank_1(module):
    if rank() == 1 and isinstance(module, Block):
        raise ValueError("no such layer")
    init_fn(module)


def mistakes():
    only_variance = skipping("BatchNorm1d", lambda m: [t.fill_(1) for t in (m.weight, m.bias, m.running_var)])
    no_mask = skipping("Model", lambda module: module.positions.zero_())
    cases = [
        (skipping("LayerNorm"), "no values for 'blocks.0.norm.weight'.*3 more"),
        (skipping("LayerNorm", lambda m: [m.bias.zero_(), m.weight.mul_(2)]), "'blocks.0.norm.weight'"),
        (skipping("LayerNorm", lambda m: [m.bias.zero_(), m.weight[1:].zero_()]), "'blocks.0.norm.weight'"),
        (only_variance, "'statistics.running_mean', 'statistics.num_batches_tracked'"),
        (no_mask, "no values for 'mask'"),
        (fails_on_rank_1, "no such layer"),
        (then(lambda model: model.blocks[rank()].up.weight.zero_()), "different orders"),
        (then(lambda m: setattr(m.blocks[0].up, "weight", m.blocks[1].up.weight)), "replaced 'blocks.0.up"),
        (then(lambda m: setattr(m, "table", torch.empty(2, device="meta"))), "'table' is on the meta device"),
        (init_fn if rank() else None, "Rank 0 has no init_fn"),
    ]
    model = on_meta("current")
    for function, message in cases:
        with pytest.raises((fd.DistOptError, ValueError), match=message):
            optimizer_for(model, init_fn=function, shard_params=True, **{"device": "cpu"} if function else {})
        vars(model).pop("table", None)
        assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    with pytest.raises(fd.ConfigError, match="keep_until_step"):  # found after the function has run
        optimizer_for(model, init_fn=init_fn, shard_params=True, keep_until_step="nothing")
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert train(model, optimizer_for(model, init_fn=init_fn, shard_params=True), 1)[-1].isfinite()


def test_mistakes_are_named_on_all_ranks_and_leave_the_model_on_meta(ranks):
    ranks.run(2, mistakes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass init_fn= or init_from="),
        ({"init_fn": "normal"}, "Pass a function"),
        ({"init_from": {}}, "file's or folder's path"),
        ({"init_fn": init_fn, "model": None}, "Pass model="),
        ({"init_fn": init_fn, "device": "meta"}, "cannot be meta"),
        ({"init_fn": init_fn, "device": "gpu"}, "not available"),
        ({"device": "cpu"}, "is for init_fn"),
    ],
)
def test_wrong_keywords(options, message):
    model = on_meta()
    with pytest.raises(fd.ConfigError, match=message):
        fd.DistributedAdam(model.parameters(), **{"model": model} | options)


def test_modules_that_have_values_keep_them():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)).eval()
    model[2].running_mean.fill_(3)
    with pytest.raises(fd.ConfigError, match="the model has none"):
        optimizer_for(model, init_fn=init_fn)
    model[1], before = nn.Linear(4, 4, device="meta"), model[0].weight.clone()
    optimizer_for(model, init_fn=init_fn)
    assert_same_bits(model[0].weight.detach(), before.detach())
    assert model(torch.ones(1, 4)).isfinite().all() and model[2].running_mean.tolist() == [3] * 4


def test_a_call_for_the_whole_model_spares_a_loaded_backbone_and_names_it(caplog):
    model = fd.convert_to_fp8(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)))
    model(torch.randn(4, 16))
    before = {name: values.clone() for name, values in model.state_dict().items()}
    model.append(nn.Linear(16, 16, device="meta"))

    def init(module):
        if module is model:
            model.apply(init_fn)
            model[2].weight.copy_(model[0].weight)

    optimizer_for(model, init_fn=init)
    for name, values in before.items():
        assert_same_bits(model.state_dict()[name], values)
    assert torch.equal(model[2].weight, before["0.weight"])
    assert "Not initializing '0.weight'" in caplog.text


def test_what_the_function_freezes_stays_frozen():
    def init(module):
        init_fn(module)
        if module is model:
            model[0].weight.requires_grad = False
            model[1].weight = nn.Parameter(torch.eye(4), requires_grad=False)

    model = nn.Sequential(nn.Linear(4, 4, device="meta"), nn.Linear(4, 4, device="meta"))
    optimizer = optimizer_for(model, init_fn=init)
    model(torch.ones(1, 4)).sum().backward()
    optimizer.step()
    assert [param.requires_grad for param in model.parameters()] == [False, True] * 2
    assert torch.equal(model[1].weight, torch.eye(4))


def test_a_recurrent_layer():
    torch.manual_seed(0)
    expected, layer, inputs = nn.LSTM(4, 4), nn.LSTM(4, 4, device="meta"), torch.ones(2, 4)
    torch.manual_seed(0)
    optimizer_for(layer, init_fn=nn.LSTM.reset_parameters)
    assert_same_bits(layer(inputs)[0].detach(), expected(inputs)[0].detach())


def test_a_method_of_the_model_does_not_keep_it_alive():
    class Own(nn.Linear):
        def initialize(self, module):
            module.reset_parameters()

    model = Own(4, 4, device="meta")
    optimizer, alive = optimizer_for(model, init_fn=model.initialize), weakref.ref(model)
    gc.collect()  # a first call, which compiles or imports, can leave its arguments in a cycle
    del model
    assert alive() is None and optimizer.param_groups


def resumes(folder, cases):
    for shape, options in map(split, cases):
        model = whole(**shape)
        train(model, optimizer := optimizer_for(model, **options), 1)
        fd.save_checkpoint(folder, model, optimizer)
        fd.load_checkpoint(folder, model, optimizer)  # which may give frozen weights other, equivalent scales
        torch.manual_seed(0)
        expected = results(model, optimizer)

        model, called = on_meta(**shape), []

        def only_the_mask(module, called=called):
            called.append(type(module))
            init_fn(module)

        optimizer = optimizer_for(model, init_from=folder, init_fn=only_the_mask, **options)
        assert called == [Model]
        with pytest.raises(fd.UsageError, match="Call load_checkpoint"):
            train(model, optimizer)
        with pytest.raises(fd.DistOptError, match="Call load_checkpoint"):
            fd.save_checkpoint(folder, model, optimizer)
        fd.load_checkpoint(folder, model, optimizer)
        torch.manual_seed(0)
        assert_same_results(results(model, optimizer), expected)


@pytest.mark.parametrize("cases", [CASES[:1], *slow(CASES[1:] + MORE_CASES[:3])])
def test_a_checkpoint_resumes_into_a_meta_model(ranks, tmp_path, cases):
    ranks.run(2, resumes, folder=tmp_path / "saved", cases=cases)
