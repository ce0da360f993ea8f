"""Builds each of Megatron-Bridge's recipes, up to the configs that it would pass to the adapter."""

import dataclasses
import importlib
import inspect
import re
import warnings
from pathlib import Path
from unittest.mock import patch

from tests.stack import bridge_imports, bridge_pretrain

bridge_imports.load()

from megatron import bridge  # noqa: E402
from megatron.bridge.models.gpt_provider import GPTModelProvider  # noqa: E402
from megatron.bridge.training.mixed_precision import get_mixed_precision_config  # noqa: E402
from megatron.core.distributed import DistributedDataParallelConfig  # noqa: E402
from megatron.core.optimizer import OptimizerConfig  # noqa: E402

from fp8_distopt.errors import ConfigError  # noqa: E402
from fp8_distopt.integrations.megatron import options  # noqa: E402
from fp8_distopt.integrations.megatron.schedule import Graphs, graphs_of  # noqa: E402
from fp8_distopt.runtime import devices  # noqa: E402


class _SmallGpt:
    """In place of a model that a recipe would look up on the Hugging Face Hub."""

    def __init__(self, *args, **kwargs):
        pass

    def to_megatron_provider(self, *args, **kwargs):
        return GPTModelProvider(num_layers=48, hidden_size=64, num_attention_heads=4, vocab_size=128)

    get_model_config = to_megatron_provider


def recipe_functions(package):
    root = Path(bridge.__file__).parent
    for path in sorted((root / package).rglob("*.py")):
        parts = path.relative_to(root).with_suffix("").parts
        if "__init__" not in parts and "utils" not in parts[:-1]:
            module = importlib.import_module(".".join([bridge.__name__, *parts]))
            own = {
                f
                for _, f in inspect.getmembers(module, inspect.isfunction)
                if f.__module__ == module.__name__
            }
            yield from sorted(
                (f for f in own if re.fullmatch(r"[a-z]\w*_config", f.__name__)), key=lambda f: f.__name__
            )


def build(function):
    with patch.multiple(bridge.AutoBridge, from_hf_pretrained=_SmallGpt, from_hf_config=_SmallGpt):
        return _resolved(function())


def _resolved(recipe):
    if recipe.mixed_precision is not None:
        precision = get_mixed_precision_config(recipe.mixed_precision)
        precision.finalize()
        precision.setup(recipe.model, recipe.optimizer, recipe.ddp)
    # Bridge copies these too, after checks that need the real model's experts.
    for name, value in vars(recipe.comm_overlap).items() if recipe.comm_overlap else ():
        for config in (recipe.model, recipe.optimizer, recipe.ddp):
            if value is not None and hasattr(config, name):
                setattr(config, name, value)
    recipe.ddp.use_megatron_fsdp |= recipe.dist.use_megatron_fsdp
    return recipe


def survey(package):
    """Return each recipe's refused fields and used settings, and the recipes that do not build."""
    recipes, not_built = {}, []
    for function in recipe_functions(package):
        name = f"{function.__module__}.{function.__name__}"
        try:
            recipe = build(function)
        except Exception:
            not_built.append(name)
        else:
            recipes[name] = _refused_fields(recipe), used_settings(recipe)
    return recipes, not_built


def _refused_fields(recipe):
    fields = set()
    for check, config in (
        (options.check_optimizer_config, recipe.optimizer),
        (options.check_ddp_config, recipe.ddp),
        (options.check_model_config, recipe.model),
    ):
        try:
            with (
                warnings.catch_warnings(action="error"),
                patch.object(devices, "device_count", lambda kind: 8),
            ):
                check(config)
        except ConfigError as error:
            fields.update(re.findall(r"^\w+\.(\w+)=", str(error), re.MULTILINE) or [str(error)])
    return fields


def used_settings(recipe):
    """The fields of the optimizer's and the wrapper's configs that are not at their defaults, and graphs."""
    used = {
        field.name
        for config, kind in ((recipe.optimizer, OptimizerConfig), (recipe.ddp, DistributedDataParallelConfig))
        for field in dataclasses.fields(kind)
        if getattr(config, field.name) != field.default
    }
    has_graphs = graphs_of(recipe.model) is not Graphs.NONE or recipe.model.external_cuda_graph
    return used | {"cuda_graph_impl"} if has_graphs else used


def settings_of_runs(runs):
    return set().union(*(used_settings(_resolved(bridge_pretrain.make_recipe(*run))) for run in runs))
