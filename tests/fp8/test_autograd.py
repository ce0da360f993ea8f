"""`torch.func`, forward-mode AD, second derivatives and selective checkpointing, against the dense model."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad, functional
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers.pytorch_utils import Conv1D

import fp8_distopt as fd
from fp8_distopt.runtime import devices
from tests.models import batch, build, loss_of, mlp, train
from tests.oracle import Oracle, assert_same_snapshots, snapshot

aten = torch.ops.aten
RECIPES = ["current", "delayed", "blockwise", "mxfp8"]


def two_layers(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 48), nn.Tanh(), Conv1D(16, 48))
    nn.init.normal_(model[2].weight, std=0.2)
    return model


def dense_twin(model):
    return fd.convert_from_fp8(copy.deepcopy(model))


def assert_near(ours, dense, tolerance=0.15):
    """E4M3 inputs are off by about 3%, and E5M2 gradients by about 6% in each layer."""
    if isinstance(dense, dict):
        ours, dense = list(ours.values()), list(dense.values())
    if isinstance(dense, torch.Tensor):
        ours, dense = [ours], [dense]
    for actual, expected in zip(ours, dense, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert (actual.float() - expected.float()).norm() < tolerance * expected.float().norm()


def energy(model):
    return lambda x: model(x).square().sum()


def with_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))


def of_bias(model, x):
    return lambda bias: func.functional_call(model, {"0.bias": bias}, (x,))


def with_bias_tangent(model, x):
    with forward_ad.dual_level():
        bias = model[0].bias.detach()
        return forward_ad.unpack_dual(of_bias(model, x)(forward_ad.make_dual(bias, bias.cos())))


def detached(model):
    return {name: param.detach() for name, param in model.named_parameters()}


def of_params(model):
    return lambda params, x: func.functional_call(model, params, (x,)).square().sum()


def vmap_over_backward(model, x):
    y = model(x := x.clone().requires_grad_())
    inputs = [x, *model.parameters()]
    return func.vmap(lambda v: torch.autograd.grad(y, inputs, v, retain_graph=True))(
        torch.stack([y, y.cos()])
    )


def penalty_gradients(model, x):
    (slope,) = torch.autograd.grad(energy(model)(x := x.clone().requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])


def hessian_times_vector(model, x):
    params = list(model.parameters())
    grads = torch.autograd.grad(energy(model)(x), params, create_graph=True)
    return torch.autograd.grad(
        sum((g * p.detach()).sum() for g, p in zip(grads, params, strict=True)), params
    )


TRANSFORMS = {
    "grad": lambda model, x: func.grad(energy(model))(x),
    "vmap": lambda model, x: func.vmap(model)(x),
    "vmap of the last dimension": lambda model, x: func.vmap(model, in_dims=1, out_dims=1)(x.t()),
    "vmap of vmap": lambda model, x: func.vmap(func.vmap(model))(x.view(2, 2, 2, 32)),
    "vmap of grad": lambda model, x: func.vmap(func.grad(energy(model)))(x),
    "grad of vmap": lambda model, x: func.grad(lambda x: func.vmap(energy(model))(x).sum())(x),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),)),
    "vjp": lambda model, x: func.vjp(model, x)[1](x[:, :16]),
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "jacfwd": lambda model, x: func.jacfwd(model)(x),
    "hessian": lambda model, x: func.hessian(energy(model))(x[0]),
    "functionalize": lambda model, x: func.functionalize(model)(x),
    "dual input": with_tangent,
    "dual bias": with_bias_tangent,
    "jacrev of a bias": lambda model, x: func.jacrev(of_bias(model, x))(model[0].bias.detach()),
    "vmap of a bias": lambda model, x: func.vmap(of_bias(model, x))(x.repeat(1, 2)[:, :48]),
    "detached parameters": lambda model, x: func.functional_call(model, detached(model), (x,)),
    "grad of parameters": lambda model, x: func.grad(of_params(model))(detached(model), x),
    "per-sample gradients": lambda model, x: func.vmap(func.grad(of_params(model)), (None, 0))(
        detached(model), x
    ),
    "jvp of parameters": lambda model, x: func.jvp(
        partial(of_params(model), x=x), (detached(model),), ({k: 2 * v for k, v in detached(model).items()},)
    ),
    "vectorized jacobian": lambda model, x: functional.jacobian(model, x, vectorize=True),
    "vmap over backward": vmap_over_backward,
    "vectorized hessian": lambda model, x: functional.hessian(energy(model), x[0], vectorize=True),
    "gradient penalty": penalty_gradients,
    "hessian of parameters": hessian_times_vector,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_follows_the_dense_model(name):
    model, x = fd.convert_to_fp8(two_layers()), batch(0)
    assert_near(TRANSFORMS[name](model, x), TRANSFORMS[name](dense_twin(model), x))


def train_between_transforms(recipe, names):
    """The transforms come straight after a step, when weights are being gathered, and after a backward."""
    results = []
    for used in (names, []):
        model, optimizer = build(two_layers, recipe, kernels="numba")
        for step in range(2):
            ours = [TRANSFORMS[name](model, batch(step)) for name in used[:1]]
            loss_of(model, step).backward()
            ours += [TRANSFORMS[name](model, 1.01 * batch(step)) for name in used[1:] * step]
            for index, (name, result) in enumerate(zip(used, ours, strict=False)):
                x = batch(step) * (1.01 if index else 1)
                assert_near(result, TRANSFORMS[name](dense_twin(model), x))
            optimizer.step()
            optimizer.zero_grad()
        scales = model[0].weight.delayed_scales
        results.append((snapshot(model, optimizer), None if scales is None else scales.tolist()))
    assert_same_snapshots(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


@pytest.mark.parametrize(
    "recipe", [name if name == "delayed" else pytest.param(name, marks=pytest.mark.slow) for name in RECIPES]
)
def test_transforms_leave_training_alone(recipe):
    # These end with an ordinary backward that asks for the weights' gradients, which records amaxes.
    recording = ["gradient penalty", "hessian of parameters"] if recipe == "delayed" else []
    train_between_transforms(recipe, [name for name in TRANSFORMS if name not in recording])


def test_a_transform_may_be_the_first_to_read_gathered_weights(ranks):
    ranks.run(2, train_between_transforms, recipe="mxfp8", names=["vmap of grad", "jvp"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_transform_sees_the_output_of_the_ordinary_forward(recipe):
    model, optimizer = build(two_layers, recipe)
    train(model, optimizer, 1)
    x = 4 * batch(1)  # which saturates a delayed scale
    torch.testing.assert_close(func.jvp(model[0], (x,), (x,))[0], model[0](x))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["vmap of grad", "jvp", "gradient penalty", "hessian of parameters"])
def test_transforms_in_bf16(name, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model, x = fd.convert_to_fp8(two_layers().to(dtype)), batch(0).to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert_near(TRANSFORMS[name](model, x), TRANSFORMS[name](dense_twin(model), x))


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: func.vmap(energy(model))(x).mean(),
        lambda model, x: energy(model)(x) + func.grad(energy(model))(x).square().sum(),
        lambda model, x: torch.autograd.grad(energy(model)(x), x, create_graph=True)[0].square().sum(),
    ],
    ids=["vmap", "func.grad", "create_graph"],
)
def test_a_loss_built_on_a_transform_trains_the_weights(loss):
    model = two_layers()
    oracle, optimizer = Oracle(model), fd.DistributedAdam(fd.convert_to_fp8(model).parameters())
    oracle.observe(loss(model, batch(0).requires_grad_())).backward()
    optimizer.step()
    oracle.step()
    oracle.check(optimizer)


def test_the_handle_for_second_derivatives_keeps_no_input_alive():
    layer, x = fd.convert_to_fp8(nn.Linear(32, 48)), 2 * batch(0).requires_grad_()
    storage = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    y = layer(x)
    gc.collect()  # a first call, which compiles or imports, can leave its arguments in a cycle
    del x
    assert storage.expired() and y.requires_grad


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("recipe", ["current", "mxfp8"])
def test_a_linearized_model_follows_the_dense_one(recipe):
    model, x = fd.convert_to_fp8(two_layers(), recipe), batch(0)
    assert_near(func.linearize(model, x)[1](x.cos()), func.jvp(dense_twin(model), (x,), (x.cos(),))[1])


def test_a_transform_sees_a_write_to_a_frozen_models_state_dict():
    model, x = fd.convert_to_fp8(two_layers().requires_grad_(False), frozen=True), batch(0)
    dense = dense_twin(model)
    for each in (model, dense):
        each.state_dict()["0.weight"].mul_(2)
    assert_near(TRANSFORMS["grad"](model, x), TRANSFORMS["grad"](dense, x))


@pytest.mark.slow
def test_a_transform_compiles():
    torch.compiler.reset()
    model, x = fd.convert_to_fp8(nn.Linear(32, 48)), batch(0)
    per_sample = func.vmap(func.grad(energy(model)))
    torch.testing.assert_close(
        torch.compile(per_sample, backend="aot_eager", fullgraph=True)(x), per_sample(x)
    )


def keep_matmuls(context, op, *args, **kwargs):
    kept = op in (aten._scaled_mm.default, aten.mm.default, aten.addmm.default)
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


def keep_results(context, op, *args, **kwargs):
    """Keep everything but the amax of a delayed cast, which is raised in place."""
    kept = op.overloadpacket not in (aten.zeros_like, aten.clamp_)
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


def check_selective_checkpointing(policy, recipe="current", dtype=None, autocast=False, **options):
    results = []
    for checkpointed in (False, True):
        model, optimizer = build(mlp, recipe, dtype=dtype, **{"kernels": "numba"} | options)
        contexts = partial(create_selective_checkpoint_contexts, policy)
        run = partial(checkpoint, model, use_reentrant=False, context_fn=contexts) if checkpointed else model
        for step in range(2):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                y = run(batch(step).to(dtype))
            y.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


@pytest.mark.parametrize("policy", [keep_matmuls, keep_results])
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"recipe": "delayed"}, {"dtype": torch.bfloat16}, {"autocast": True}],
    ids=["fp32", "delayed", "bf16", "autocast"],
)
def test_selective_checkpointing_changes_no_bit(monkeypatch, options, native, policy):
    if native:
        monkeypatch.setattr(devices, "fp8_matmul_problem", lambda device: None)
    check_selective_checkpointing(policy, **options)


def test_selective_checkpointing_does_not_see_the_gather(ranks):
    ranks.run(2, check_selective_checkpointing, policy=keep_results, recipe="mxfp8")


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", ["vmap of grad", "jvp", "gradient penalty", "hessian of parameters"])
def test_transforms_on_a_gpu(name, recipe):
    model, x = fd.convert_to_fp8(two_layers().cuda(), recipe), batch(0).cuda()
    assert_near(TRANSFORMS[name](model, x), TRANSFORMS[name](dense_twin(model), x))


@pytest.mark.gpu
def test_selective_checkpointing_on_a_gpu():
    model, x = fd.convert_to_fp8(two_layers().cuda()), batch(0).cuda()
    contexts = partial(create_selective_checkpoint_contexts, keep_matmuls)
    outputs = model(x), checkpoint(model, x, use_reentrant=False, context_fn=contexts)
    plain, recomputed = (torch.autograd.grad(y.square().sum(), list(model.parameters())) for y in outputs)
    assert all(map(torch.equal, plain, recomputed))
