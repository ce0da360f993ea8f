"""A test model and dedicated ranks, since the Transformer Engine stand-in must not affect other tests."""

import functools
import importlib
import os
from types import SimpleNamespace

import torch
from torch import nn

import fp8_distopt as fd
from tests import oracle
from tests.integrations.te import kernels, stand_in
from tests.ranks import RankPool

POOL = RankPool()
RECIPES = ["delayed", "current", "blockwise", "mxfp8"]
BLOCKS = {"blockwise": (128, 128), "mxfp8": (1, 32)}
ADAM = {"lr": 3e-3, "weight_decay": 0.1}
FP8 = torch.float8_e4m3fn


def on_ranks(size):
    """Run a test's body on the ranks."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            POOL.run(size, _run_body, module=body.__module__, name=body.__name__, arguments=arguments)

        return test

    return decorate


def _run_body(module, name, arguments):
    os.environ["FP8_DISTOPT_KERNELS"] = "torch"
    stand_in.load()
    # It would all-reduce the amaxes of earlier tests, which only some ranks have run.
    importlib.import_module("transformer_engine.pytorch.fp8").FP8GlobalStateManager.reset()
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def library():
    return importlib.import_module("transformer_engine.pytorch")


def recipe_named(name):
    """A "+" flips the choice of power-of-two scales, and sets a floor that some amaxes are below."""
    recipes = importlib.import_module("transformer_engine.common.recipe")
    recipe = {
        "delayed": lambda: recipes.DelayedScaling(amax_history_len=4, margin=1),
        "current": recipes.Float8CurrentScaling,
        "blockwise": recipes.Float8BlockScaling,
        "mxfp8": recipes.MXFP8BlockScaling,
        "nvfp4": lambda: recipes.NVFP4BlockScaling(),
        "nvfp4 1x16": lambda: recipes.NVFP4BlockScaling(disable_2d_quantization=True),
    }[name.rstrip("+")]()
    if name.endswith("+"):
        recipe.fp8_quant_fwd_weight = recipes.QParams(power_2_scale=name == "current+", amax_epsilon=0.09)
    return recipe


class Model(nn.Module):
    """Its sizes give partial blocks and padded scales. Ranks start from different weights."""

    def __init__(self, name, seed=0, dtype=torch.float32, fuse=False, device="cpu", exact=True, **options):
        super().__init__()
        te, self.name, self.recipe, self.dtype = library(), name, recipe_named(name), dtype
        torch.manual_seed(100 * seed + oracle.rank())
        options |= {"params_dtype": dtype, "fuse_wgrad_accumulation": fuse, "device": device}
        with te.fp8_model_init(recipe=self.recipe, preserve_high_precision_init_val=exact):
            self.up, self.down = te.Linear(160, 288, **options), te.Linear(288, 160, **options)
        self.head = te.Linear(160, 32, **options)

    @property
    def quantized(self):
        return [self.up.weight, self.down.weight]

    def forward(self, step, layers=("up", "down", "head")):
        generator = torch.Generator().manual_seed(10 * step + oracle.rank())
        x = torch.randn(32, 160, generator=generator).to(self.head.bias.device, self.dtype).requires_grad_()
        with library().fp8_autocast(fp8_recipe=self.recipe):
            for layer in layers:
                x = getattr(self, layer)(x).tanh()
        return (x.float() - 0.5).square().mean()


def build(model, **options):
    return fd.DistributedAdam(model.parameters(), model=model, **ADAM | {"bucket_cap_mb": 0.2} | options)


def train(model, optimizer, steps):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def oracle_for(model, **options):
    """Build the oracle, before the optimizer. Hooks feed it, so the layers must not use fusion."""
    initial = [
        (name, nn.Parameter(getattr(param, "get_high_precision_init_val", param.detach)().to(param.device)))
        for name, param in model.named_parameters()
    ]
    plain = SimpleNamespace(named_parameters=lambda: initial, get_parameter=model.get_parameter)
    judge = oracle.Oracle(plain, **ADAM | options)
    for name, master in judge.masters.items():
        param = model.get_parameter(name)
        if oracle.rank_count() > 1:
            torch.distributed.broadcast(master, 0)

        def observe(grad, name=name):
            judge.local[name] = judge.local.get(name, 0) + grad.float()

        param.register_hook(observe)
    return judge


def assert_follows(judge, state_of):
    for name, master in judge.masters.items():
        actual = state_of(judge.model.get_parameter(name))
        for key, expected in {"master": master, **judge.optimizer.state.get(master, {})}.items():
            if key != "step":
                tolerance = 2e-5 * expected.abs().max().item()
                torch.testing.assert_close(actual[key], expected, rtol=0, atol=tolerance, msg=f"{name}/{key}")


def values(weight, columnwise=False):
    return kernels.as_matmuls_read(weight, columnwise).cpu()


def assert_is_cast_of(weight, master, name, multiplier=None):
    """Check both copies as Transformer Engine decodes them. `multiplier` is the delayed scale."""
    master, block = master.cpu(), BLOCKS.get(name.rstrip("+"), tuple(master.shape))
    amax = torch.nn.functional.max_pool2d(master.abs()[None], block, ceil_mode=True)[0]
    amax = amax.clamp(min=0.09 if name.endswith("+") else 0)
    if name == "delayed":
        scales = weight._scale_inv.cpu().view(1, 1) if multiplier is None else 1 / multiplier.cpu().view(1, 1)
    elif name in ("current", "blockwise+"):
        scales = 1 / (torch.full_like(amax, 448) / amax)
    else:
        scales = amax.apply_(lambda top: oracle.expected_scale(top, FP8))
    scales = oracle.per_element(scales, block, master.shape)
    expected = (master * (1 / scales)).clamp(-448, 448).to(FP8).float() * scales
    assert torch.equal(values(weight), expected)
    if name == "mxfp8":
        expected = oracle.rounded_to_fp8(expected, FP8, (32, 1)).float()
    if any(getattr(weight, key, None) is not None for key in ("_transpose", "_columnwise_data")):
        assert torch.equal(values(weight, columnwise=True), expected)


def assert_current(model, optimizer):
    for weight in model.quantized:
        assert_is_cast_of(weight, optimizer.full_state(weight)["master"], model.name)


def buffers(weight):
    return {key: part for key, part in weight.get_metadata().items() if isinstance(part, torch.Tensor)}


def snapshot(model, optimizer):
    tensors = {}
    for name, param in model.named_parameters():
        parts = buffers(param) if hasattr(param, "_quantizer") else {"value": param}
        parts |= optimizer.full_state(param) if param.requires_grad else {}
        tensors |= {f"{name}/{key}": part.detach().clone() for key, part in parts.items()}
    return tensors


def check_against_adamw(name, device="cpu", dtype=torch.float32, **options):
    model = Model(name, dtype=dtype, device=device)
    judge = oracle_for(model, max_grad_norm=0.05)
    optimizer = build(model, max_grad_norm=0.05, **options)
    assert_follows(judge, optimizer.full_state)
    assert_current(model, optimizer)
    addresses = [{key: part.data_ptr() for key, part in buffers(w).items()} for w in model.quantized]
    for step in range(3):
        model(step).backward()
        told = [w._quantizer.scale.clone() if name == "delayed" else None for w in model.quantized]
        optimizer.step()
        judge.step()
        assert judge.norm > 0.05
        assert_follows(judge, optimizer.full_state)
        for weight, multiplier, before in zip(model.quantized, told, addresses, strict=True):
            master = optimizer.full_state(weight)["master"]
            assert_is_cast_of(weight, master, name, multiplier)
            assert {key: part.data_ptr() for key, part in buffers(weight).items()} == before
            if multiplier is not None:
                assert multiplier > 100 and weight._quantizer.scale == multiplier
                assert weight._quantizer.amax == master.abs().max()
    optimizer.check_replicas()
    return model, optimizer


def check_fused_against_unfused(name, device="cpu", **options):
    """Cover backwards outside `no_sync`, a discarded one, and one that skips the weights."""
    states = []
    for fuse in (False, True):
        model = Model(name, fuse=fuse, device=device)
        optimizer = build(model, **options)
        for step in range(2):
            model(7).backward()
            optimizer.zero_grad()
            torch.autograd.grad(model(8), model.up.bias)
            with optimizer.no_sync():
                model(step).backward()
            for loss in [model(step + 2), model(step + 4)]:
                loss.backward()
            optimizer.step()
        states.append([optimizer.full_state(param)["exp_avg"] for param in model.parameters()])
    return states
