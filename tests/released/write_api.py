"""Writes api.json. See README.md for when and how to run it."""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import torch

from fp8_distopt.bench.command import BENCHMARKS
from fp8_distopt.cli import COMMANDS
from tests.released.surface import arguments_of, parser_of, signature_of

HERE = Path(__file__).parent
ADAPTERS = ["apex", "nemo", "megatron", "accelerate", "transformers", "lightning"]
DOCUMENTED_PATHS = [
    "fp8_distopt.pretrain.config:TrainConfig",
    "fp8_distopt.pretrain.trainer:Trainer",
    "fp8_distopt.checkpoint.reader:CheckpointReader",
    "fp8_distopt.comm.transport:Transport",
]
# Classes that users get from the package, or implement, but do not build.
NO_CONSTRUCTOR = {"Fp8Weight", "MegatronOptimizer", "Transport"}
# Members that only the package's own modules use.
INTERNAL = {"adopt", "whole_states", "attach", "require_finalized", "set_hyperparameters"}
INTERNAL |= {"read_as", "saved", "value", "read", "verify", "require_files"}
# Defaults of attributes that each instance sets, and that test_api.py reads from an instance.
INTERNAL |= {"adam_w_mode", "average_grad_sync", "overlap_grad_sync"}
# Members that torch, Apex or NeMo use although they look private.
EXTERNAL = {"_step_supports_amp_scaling", "_custom_amp_unscale_grads", "_finish_bucket_grad_sync"}
EXTERNAL |= {"_try_start_bucket_param_sync", "_finish_bucket_param_sync"}


def public_names():
    for name in ["fp8_distopt", *(f"fp8_distopt.integrations.{adapter}" for adapter in ADAPTERS)]:
        module = importlib.import_module(name)
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == name]
        yield from (f"{name}:{key}" for key in getattr(module, "__all__", own) if not key.startswith("_"))
    for example in sorted((HERE.parents[1] / "examples").glob("*.py")):
        for node in ast.walk(ast.parse(example.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fp8_distopt"):
                yield from (f"{node.module}:{alias.name}" for alias in node.names)
    yield from DOCUMENTED_PATHS


def is_ours(cls):
    return cls.__module__.startswith("fp8_distopt")


def members(cls):
    if dataclasses.is_dataclass(cls):
        return []  # its signature lists the fields
    names = {name for base in filter(is_ours, cls.__mro__) for name in vars(base)}
    if issubclass(cls, torch.Tensor):
        names -= set(dir(torch.Tensor)) - {"dequantize"}
    return sorted({name for name in names if not name.startswith("_") or name in EXTERNAL} - INTERNAL)


def describe():
    objects = {name: pkgutil.resolve_name(name) for name in public_names()}
    name_of = {value: name for name, value in objects.items() if inspect.isclass(value)}
    names, bases = {}, {}
    for name, value in objects.items():
        is_built = callable(value) and value.__name__ not in NO_CONSTRUCTOR and not name.endswith("Error")
        names[name] = signature_of(value) if is_built else None
        if value not in name_of:
            continue
        for member in members(value):
            attribute = getattr(value, member)
            names[f"{name}.{member}"] = signature_of(attribute) if callable(attribute) else None
        foreign = next(base for base in value.__mro__ if not is_ours(base))
        bases[name] = [name_of[base] for base in value.__mro__[1:] if base in name_of]
        if foreign is not object and foreign.__module__ != "typing":
            bases[name].append(f"{foreign.__module__}:{foreign.__name__}")
    return {
        "names": names,
        "bases": {name: found for name, found in bases.items() if found},
        "commands": {command: arguments_of(parser_of(command)) for command in COMMANDS},
        "benchmarks": list(BENCHMARKS),
    }


if __name__ == "__main__":
    (HERE / "api.json").write_text(json.dumps(describe(), indent=1) + "\n")
