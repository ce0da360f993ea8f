"""Converted models that are pickled whole, as by `torch.save(model, path)`."""

import gc

import torch
from safetensors.torch import save_file
from torch import nn

import fp8_distopt as fd

RECIPES = ["current", "delayed", "blockwise", "mxfp8"]
NAMES = [*RECIPES, "frozen", "in-training", "trained"]
INPUT = (torch.arange(128.0).view(4, 32) * 7 % 31 - 15) / 8


def converted(recipe, dtype=torch.float32, frozen=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 16, dtype=dtype)).requires_grad_(not frozen)
    return fd.convert_to_fp8(model, recipe, frozen=frozen, **options)


def optimizer_for(model, **options):
    return fd.DistributedAdam(model.parameters(), 0.02, model=model, kernels="torch", **options)


def output_of(model):
    return model(INPUT.to(model[0].bias.dtype))


def train(model, optimizer):
    for _ in range(3):
        output_of(model).square().mean().backward()
        optimizer.step()


def observe(model):
    """Return the model's output, its tensors, and the master that a new optimizer starts from."""
    weight = model[0].weight
    seen = {
        name: getattr(weight, name) for name in ("codes", "scale", "transposed_codes", "transposed_scale")
    }
    seen |= {"output": output_of(model), "bias": model.state_dict()["0.bias"]}
    seen = {name: tensor.detach().clone() for name, tensor in seen.items() if tensor is not None}
    if weight.requires_grad:
        seen["master"] = optimizer_for(model).full_state(weight)["master"]
    return seen


def write_pickles(folder):
    def write(name, model):
        torch.save(model, folder / f"{name}.pt")
        output, seen = output_of(model), observe(torch.load(folder / f"{name}.pt", weights_only=False))
        torch.testing.assert_close(seen["output"], output, rtol=0, atol=0.1)  # delayed scales are not pickled
        save_file(seen, folder / f"{name}.safetensors")

    folder.mkdir(exist_ok=True)
    for recipe in RECIPES:
        write(recipe, converted(recipe))
    write("frozen", converted("current", torch.bfloat16, frozen=True, transpose_cache=False))
    model = converted(fd.DelayedScaling(gradient=fd.E4M3, history=4, margin=1))
    train(model, optimizer := optimizer_for(model, precision="compact"))
    write("in-training", model)  # with the optimizer's hooks on its modules
    del optimizer
    model = converted("mxfp8")
    train(model, optimizer_for(model))
    gc.collect()
    write("trained", model)
