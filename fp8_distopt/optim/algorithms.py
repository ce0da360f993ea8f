"""Which parameters get Muon and which get AdamW, in groups that do not say."""

import itertools
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fp8_distopt.errors import ConfigError

ALGORITHMS = ("muon", "adamw")

# Only the last few components of a name count. So a block such as `time_embedding.linear_1`, or a whole
# network under `classifier`, keeps its hidden matrices, but `head.lora_A.default` is a head.
_EMBEDDING = re.compile(r"(^|[._])(emb(ed(ding)?)?s?|unembed(ding)?|wte|wpe)(_[^.]*)?(\.[^.]+)?$|_tokens?$")
_HEAD = re.compile(
    r"(^|\.)((\w+_)?head|classifier|score|output_layer)(\.[^.]+){1,3}$|^(\w+\.)?output\.weight$"
)
_BIAS = re.compile(r"(^|[._])bias(_table)?$")


def algorithm_of(group: Mapping[str, Any]) -> str:
    if (algorithm := group["algorithm"]) not in ALGORITHMS:
        raise ConfigError(f"Unknown algorithm={algorithm!r}. Choose from: {', '.join(ALGORITHMS)}.")
    return algorithm


class AlgorithmChooser:
    """Knows the embeddings, heads, biases and gains that a model has now, if there is one."""

    def __init__(self, model: nn.Module | None) -> None:
        self._not_hidden = None if model is None else _not_hidden(model)

    def split(self, group: dict[str, Any]) -> list[dict[str, Any]]:
        """Return a group with an "algorithm": itself, or a copy for each if its parameters need both.

        Its "params" must be a list of tensors, with any names under "param_names".
        """
        if group.get("algorithm") is not None:
            return [group]
        names = group.get("param_names")
        chosen = list(map(self._choose, group["params"], names or itertools.repeat("")))
        if len(set(chosen)) < 2:
            group["algorithm"] = chosen[0] if chosen else "muon"
            return [group]
        if self._not_hidden is None and names is None:
            warnings.warn(
                "Without model= or names, embeddings and heads cannot be told from hidden matrices, and get "
                "Muon too. Pass model=, or give each group an 'algorithm'.",
                stacklevel=1,
            )
        halves = [group | {"algorithm": algorithm} for algorithm in ALGORITHMS]
        for half, key in itertools.product(halves, group.keys() & {"params", "param_names"}):
            half[key] = list(itertools.compress(group[key], (own == half["algorithm"] for own in chosen)))
        return halves

    def _choose(self, param: torch.Tensor, name: str) -> str:
        is_hidden = id(param) not in (self._not_hidden or ()) and not _is_named_for_adamw(name)
        return "muon" if is_hidden and _is_matrix(param) else "adamw"


def _is_matrix(param: torch.Tensor) -> bool:
    """A gain of shape [1, width] is a vector."""
    return not nn.parameter.is_lazy(param) and sum(size > 1 for size in param.shape) >= 2


def _is_named_for_adamw(name: str) -> bool:
    return any(pattern.search(name.lower()) for pattern in (_EMBEDDING, _HEAD, _BIAS))


def _not_hidden(model: nn.Module) -> set[int]:
    """Return the ids of the model's embeddings, heads, biases and gains."""
    modules: list[Any] = list(model.modules())
    embeddings = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    norms = [module for module in modules if isinstance(module, nn.LayerNorm | nn.RMSNorm)]
    heads = [m.get_output_embeddings() for m in modules if hasattr(m, "get_output_embeddings")]
    found = [p for m in (*embeddings, *norms, *heads) if isinstance(m, nn.Module) for p in m.parameters()]
    found += [p for name, p in model.named_parameters(remove_duplicate=False) if _is_named_for_adamw(name)]
    # Under any name, a last matrix with a row for each token is a head.
    last = list(filter(_is_matrix, model.parameters()))[-1:]
    found += [p for p in last if any(len(p) == embedding.num_embeddings for embedding in embeddings)]
    return set(map(id, found))
