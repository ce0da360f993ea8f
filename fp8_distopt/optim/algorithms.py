"""Which parameters get Muon and which get AdamW, in groups that do not say."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fp8_distopt.errors import ConfigError

ALGORITHMS = ("muon", "adamw")

# Matched against a parameter's name. Embeddings are found by the last two components only, so that a block
# such as `time_embedding.linear_1` keeps its hidden matrices.
_EMBEDDING = re.compile(r"(^|[._])(emb(ed(ding)?)?s?|unembed(ding)?|wte|wpe)(_[^.]*)?(\.[^.]+)?$|_tokens?$")
_HEAD = re.compile(r"(^|\.)((\w+_)?head|classifier|score|output_layer)\.|^(\w+\.)?output\.weight$")
_BIAS = re.compile(r"(^|[._])bias(_table)?$")
_NORMS = (nn.LayerNorm, nn.RMSNorm)


def algorithm_of(group: Mapping[str, Any]) -> str:
    if (algorithm := group["algorithm"]) not in ALGORITHMS:
        raise ConfigError(f"Unknown algorithm={algorithm!r}. Choose from: {', '.join(ALGORITHMS)}.")
    return algorithm


def split_by_algorithm(group: dict[str, Any], model: nn.Module | None) -> list[dict[str, Any]]:
    """Return a group with an "algorithm": itself, or a copy for each if its parameters need both.

    Its "params" must be a list of tensors, with any names under "param_names".
    """
    if group.get("algorithm") is not None:
        return [group]
    params, names = group["params"], group.get("param_names")
    chosen = _choose(params, names, model)
    if len(set(chosen)) < 2:
        group["algorithm"] = chosen[0] if chosen else "muon"
        return [group]
    if model is None and names is None:
        warnings.warn(
            "Without model= or names, embeddings and heads cannot be told from hidden matrices, and get Muon "
            "too. Pass model=, or give each group an 'algorithm'.",
            stacklevel=1,
        )
    lists = {key: group[key] for key in ("params", "param_names") if key in group}
    return [
        group
        | {
            key: [x for x, own in zip(items, chosen, strict=True) if own == algorithm]
            for key, items in lists.items()
        }
        | {"algorithm": algorithm}
        for algorithm in ALGORITHMS
    ]


def _choose(params: list[torch.Tensor], names: list[str] | None, model: nn.Module | None) -> list[str]:
    excluded = {id(p) for p, name in zip(params, names or (), strict=False) if _is_named_for_adamw(name)}
    excluded |= set() if model is None else _not_hidden(model)
    return ["muon" if _is_matrix(param) and id(param) not in excluded else "adamw" for param in params]


def _is_matrix(param: torch.Tensor) -> bool:
    """A gain of shape [1, width] is a vector."""
    return not nn.parameter.is_lazy(param) and sum(size > 1 for size in param.shape) >= 2


def _is_named_for_adamw(name: str) -> bool:
    return any(pattern.search(name.lower()) for pattern in (_EMBEDDING, _HEAD, _BIAS))


def _not_hidden(model: nn.Module) -> set[int]:
    """Return the ids of the model's embeddings, heads, biases and gains."""
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    modules: list[Any] = [*embeddings, *(module for module in model.modules() if isinstance(module, _NORMS))]
    getters = (
        getattr(module, "get_output_embeddings", None) for module in model.modules()
    )  # of transformers
    modules += [getter() for getter in getters if callable(getter)]
    found = {
        id(param) for module in modules if isinstance(module, nn.Module) for param in module.parameters()
    }
    found |= {
        id(p) for name, p in model.named_parameters(remove_duplicate=False) if _is_named_for_adamw(name)
    }
    # Under any name, a last matrix with a row for each token is a head.
    last = next((param for param in reversed(list(model.parameters())) if _is_matrix(param)), None)
    if last is not None and any(len(last) == embedding.num_embeddings for embedding in embeddings):
        found.add(id(last))
    return found
