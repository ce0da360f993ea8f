"""Converts a model's linear layers to FP8 layers, and back."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import nn

from fp8_distopt import ownership
from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.fp8.frozen import drop_master_if_frozen
from fp8_distopt.fp8.matmul import SIZE_MULTIPLE
from fp8_distopt.fp8.module import Fp8Layer, converted_layers, fp8_class, swap_in_place
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.tensor_parallel import (
    misfit_shape,
    quantize_local,
    rebind_wrapped_forward,
    wrapped_forward,
)
from fp8_distopt.fp8.traced import restore_linear_layers
from fp8_distopt.fp8.weight import NOMINAL_DTYPES, Fp8Weight, as_parameter, fits_fp8
from fp8_distopt.recipes import Recipe, resolve_recipe
from fp8_distopt.runtime.dtensors import is_dtensor, local_tensor, placed_like
from fp8_distopt.runtime.tensors import overlapping_pairs
from fp8_distopt.runtime.torch_private import FakeTensor, parameter_dict

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

_FROZEN = "its weight is frozen"
# The children under which PEFT's wrappers keep what they wrap. Their other children are adapters.
PEFT_BASES = ("base_model", "model", "base_layer", "original_module")


def convert_to_fp8(
    model: Model,
    recipe: str | Recipe = "current",
    filter: Callable[[nn.Module, str], bool] | None = None,
    transpose_cache: bool = True,
    *,
    frozen: bool = False,
) -> Model:
    """Store the weights of `model`'s linear layers in FP8, in place, and return `model`.

    Converts `nn.Linear` and Hugging Face `Conv1D` layers whose two sizes are multiples of 16. Skips, and
    logs, frozen weights, weights tied to an unconverted layer, PEFT's adapters and a Hugging Face
    output head.

    `filter(module, name)` selects among the eligible layers. `transpose_cache=False` saves one byte per
    weight, and transposes in every backward instead. `frozen=True` converts the frozen weights instead of the
    trainable ones, as for the base model under LoRA. They stay frozen and keep no master copy.
    """
    _require_module(model)
    resolved = resolve_recipe(recipe)
    if filter is not None and not callable(filter):
        raise ConfigError(f"filter={filter!r} is not a function. Pass one like: lambda module, name: True.")
    if not isinstance(frozen, bool):
        raise ConfigError(
            f"frozen={frozen!r} is invalid. Pass True or False, and select layers with filter=."
        )
    restore_linear_layers(model)
    chosen, skipped = _choose_layers(model, filter, frozen)
    convert_layers(chosen, resolved, transpose_cache)
    for name, reason in skipped.items():
        logger.info("Left '%s' out of FP8: %s.", name, reason)
    left_frozen = [name for name, reason in skipped.items() if reason == _FROZEN]
    if not any(isinstance(module, Fp8Layer) for module in model.modules()):
        reasons = "; ".join(sorted(set(skipped.values()))) or "the model has no linear layers"
        fix = " To convert frozen weights, pass frozen=True." if left_frozen else ""
        logger.warning("convert_to_fp8 converted no layer: %s.%s", reasons, fix)
    elif chosen and _count(model, left_frozen) > _count(model, chosen):
        logger.warning(
            "convert_to_fp8 left out most linear weights, because they are frozen. To convert a frozen base "
            "and leave its adapters as they are, pass frozen=True."
        )
    return model


def convert_like(model: nn.Module, template: nn.Module, freeze: bool) -> None:
    """Convert each layer of `model` whose namesake in `template` is in FP8, with that layer's recipe.

    `model` must run no backward. `freeze` freezes the converted weights, which frees their masters.
    """
    recipes = {
        name: weight.fp8.recipe
        for name, layer in _without_peft_names(template).items()
        if isinstance(layer, Fp8Layer)
        and isinstance(weight := local_tensor(parameter_dict(layer).get("weight")), Fp8Weight)
    }
    plain = [
        (name, layer)
        for name, layer in model.named_modules()
        if name in recipes and not isinstance(layer, Fp8Layer) and _linear_base(layer) is not None
    ]
    groups: defaultdict[tuple[Recipe, bool], dict[str, nn.Module]] = defaultdict(dict)
    for name, layer in plain:
        if _problem(layer, False) is None or _problem(layer, True) is None:
            # Only a Conv1D reads its transpose cache in forward.
            groups[recipes[name], not isinstance(layer, nn.Linear)][name] = layer
    for (recipe, transpose_cache), layers in groups.items():
        for layer in layers.values() if freeze else ():
            layer.get_parameter("weight").requires_grad_(False)
        convert_layers(layers, recipe, transpose_cache)


def convert_layers(
    chosen: Mapping[str, nn.Module], recipe: Recipe, transpose_cache: bool, mixin: type = Fp8Layer
) -> None:
    """Give each layer an FP8 weight, and put `mixin` first in its class's bases."""
    for name, layer in chosen.items():
        if ownership.owner_of(layer.get_parameter("weight")) is not None:
            raise UsageError(
                f"An optimizer already holds the weight of '{name}'. "
                "Call convert_to_fp8(model) before building the optimizer."
            )

    layers_by_weight: defaultdict[int, list[nn.Module]] = defaultdict(list)
    for layer in chosen.values():
        layers_by_weight[id(layer.weight)].append(layer)
    for layers in layers_by_weight.values():
        weight: torch.Tensor = layers[0].get_parameter("weight")
        if is_dtensor(weight):
            quantize_local(weight, recipe, transpose_cache)
        else:
            fp8 = Fp8Storage.quantize(weight, recipe, transpose_cache)
            weight = swap_in_place(weight, as_parameter(fp8, weight.dtype, weight.requires_grad))
            drop_master_if_frozen(weight)
        for layer in layers:
            rebind_wrapped_forward(layer)
            layer.weight = weight
            layer.__class__ = fp8_class(cast(type, type(layer)), mixin)
            converted_layers.add(layer)


def convert_from_fp8(model: Model) -> Model:
    """Turn `model`'s FP8 layers back into plain layers with the dequantized weights, and return it.

    An optimizer that owned those weights can no longer step.
    """
    _require_module(model)
    # Pruning and parametrizations move a weight to another name, or into a module of their own.
    held = [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in (*parameter_dict(module).items(), *vars(module).items())
        if isinstance(local_tensor(tensor), Fp8Weight)
    ]
    weights = {id(weight): weight for _, _, weight in held}
    ownership.release_owners(weights.values(), "convert_from_fp8 replaced its weights")
    dense = {key: _dense_copy(weight) for key, weight in weights.items()}
    for module in model.modules():
        if isinstance(module, Fp8Layer):
            module.__class__ = _plain_class(type(module))
    for module, name, weight in held:
        setattr(module, name, dense[id(weight)])
    return model


def _dense_copy(weight: torch.Tensor) -> torch.Tensor:
    values = placed_like(local_tensor(weight).dequantize().clone(), weight)
    return nn.Parameter(values, weight.requires_grad) if isinstance(weight, nn.Parameter) else values


def _plain_class(cls: type) -> Any:
    """Remove the FP8 mixin from a class, also where a parametrization has since subclassed it."""
    if not issubclass(cls, Fp8Layer):
        return cls
    if "plain_class" in vars(cls):
        return cls.plain_class
    return type(cls.__name__.replace("Fp8", ""), tuple(map(_plain_class, cls.__bases__)), dict(vars(cls)))


def _count(model: nn.Module, names: Iterable[str]) -> int:
    return sum(model.get_submodule(name).get_parameter("weight").numel() for name in names)


def is_peft(module: nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def _without_peft_names(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Return the modules by the names that they had before PEFT wrapped them, without the adapters."""
    if is_peft(model):
        bases = [child for name, child in model.named_children() if name in PEFT_BASES]
        return _without_peft_names(bases[0], prefix) if bases else {}
    found = {prefix: model}
    for name, child in model.named_children():
        found |= _without_peft_names(child, f"{prefix}.{name}".lstrip("."))
    return found


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"Expected a torch.nn.Module, not a {type(model).__name__}. Pass the model itself.")


def _choose_layers(
    model: nn.Module, filter: Callable[[nn.Module, str], bool] | None, frozen: bool
) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """Return the layers to convert, and the reason for each linear layer that is skipped."""
    # PEFT may have wrapped the head, so all modules within it count.
    found = [head for head in map(_output_head, model.modules()) if isinstance(head, nn.Module)]
    heads = {id(module) for head in found for module in head.modules()}
    base_modules = set(map(id, _without_peft_names(model).values()))
    chosen, skipped = {}, {}
    for name, module in model.named_modules():
        if isinstance(module, Fp8Layer) or _linear_base(module) is None:
            continue
        if id(module) not in base_modules:
            skipped[name] = "it belongs to a PEFT adapter"
        elif reason := "it is the output head" if id(module) in heads else _problem(module, frozen):
            skipped[name] = reason
        elif filter is not None and not filter(module, name):
            skipped[name] = "the filter excludes it"
        else:
            chosen[name] = module

    other_users = {
        id(param): f"{name}.{attribute}".lstrip(".")
        for name, module in model.named_modules()
        for attribute, param in module.named_parameters(recurse=False, remove_duplicate=False)
        if name not in chosen or attribute != "weight"
    }
    named = list(model.named_parameters())
    for pair in overlapping_pairs([param for _, param in named]):  # tied through .data
        for one, other in (pair, pair[::-1]):
            other_users.setdefault(id(named[one][1]), named[other][0])
    for name, module in list(chosen.items()):
        if user := other_users.get(id(module.weight)):
            skipped[name] = f"its weight is tied to '{user}'"
            del chosen[name]
    return chosen, skipped


def _linear_base(module: nn.Module) -> type[nn.Module] | None:
    for base in type(module).__mro__:
        if base is nn.Linear or (base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")):
            return base
    return None


def _output_head(module: nn.Module) -> object:
    try:
        return module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None  # type: ignore[operator]
    except (AttributeError, NotImplementedError):  # some Hugging Face models inherit it without a head
        return None


def _problem(layer: nn.Module, frozen: bool) -> str | None:
    base = _linear_base(layer)
    is_patched = "forward" in vars(layer) and wrapped_forward(layer) is None
    if base is None or type(layer).forward is not base.forward or is_patched:
        return "it has a forward of its own"
    return weight_problem(layer, frozen)


def weight_problem(layer: nn.Module, frozen: bool = False) -> str | None:
    """Return why the layer's weight cannot be stored in FP8, or None if it can."""
    weight = parameter_dict(layer).get("weight")
    kinds = (torch.Tensor,) if is_dtensor(weight) else ()
    if weight is None or type(local_tensor(weight)) not in (nn.Parameter, FakeTensor, *kinds):
        return "its weight is not a plain parameter"
    if weight.requires_grad == frozen:
        return "its weight is trainable, and frozen=True takes only frozen ones" if frozen else _FROZEN
    if weight.dtype not in NOMINAL_DTYPES:
        return f"its weight is {weight.dtype}"
    if not fits_fp8(weight.shape):
        return f"its sizes {tuple(weight.shape)} are not multiples of {SIZE_MULTIPLE}"
    if shape := misfit_shape(weight):
        return f"a shard's sizes {shape} are not multiples of {SIZE_MULTIPLE}"
    return None
