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
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)

# Only the last few components of a name count. So `time_embedding.linear_1.weight` and
# `classifier.layer1.0.conv.weight` are hidden matrices, but `head.lora_A.default.weight` is part of a head.
_NOT_HIDDEN = re.compile(
    r"""
    (^|[._]) (emb(ed(ding)?)?s? | unembed(ding)? | wte | wpe) (_[^.]*)? (\.proj(ection)?)? (\.[^.]+)? $
    | _tokens? $
    | (^|\.) ((\w+_)?head | classifier | score | output_layer | qa_outputs) (\.[^.]+){1,3} $
    | ^ (\w+\.)? output\.weight $
    | (^|[._]) (bias(_table)? | a_log) $
    """,
    re.VERBOSE | re.IGNORECASE,
)


def algorithm_of(group: Mapping[str, Any]) -> str:
    if (algorithm := group["algorithm"]) not in ALGORITHMS:
        raise ConfigError(f"Unknown algorithm={algorithm!r}. Choose from: {', '.join(ALGORITHMS)}.")
    return algorithm


def vocabulary_of(model: object) -> int:
    """Return the number of rows of a model's largest embedding, or 0."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return max((m.num_embeddings for m in modules if isinstance(m, _EMBEDDINGS)), default=0)


class AlgorithmChooser:
    """Knows the embeddings, heads, biases and gains that a model has now, if there is one.

    `vocabulary` is for the last stage of a pipeline, which has the head but not the embedding.
    """

    def __init__(self, model: nn.Module | None, vocabulary: int = 0) -> None:
        self._not_hidden = None if model is None else _not_hidden(model, vocabulary)
        self._chosen_by_shape: set[str] = set()  # for parameters without a name or a model

    def split(self, group: dict[str, Any]) -> list[dict[str, Any]]:
        """Return a group with an "algorithm": itself, or a copy for each if its parameters need both.

        Its "params" must be a list of tensors, with any names under "param_names".
        """
        if group.get("algorithm") is None and "use_muon" in group:  # the key of Muon's reference code
            group["algorithm"] = "muon" if group["use_muon"] else "adamw"
        if group.get("algorithm") is not None:
            return [group]
        names = group.get("param_names")
        chosen = list(map(self._choose, group["params"], names or itertools.repeat("")))
        if self._not_hidden is None and names is None:
            self._warn_of_a_whole_model(set(chosen))
        if len(set(chosen)) < 2:
            group["algorithm"] = chosen[0] if chosen else "muon"
            return [group]
        halves = [group | {"algorithm": algorithm} for algorithm in ALGORITHMS]
        for half, key in itertools.product(halves, group.keys() & {"params", "param_names"}):
            half[key] = list(itertools.compress(group[key], (own == half["algorithm"] for own in chosen)))
        return halves

    def _choose(self, param: torch.Tensor, name: str) -> str:
        is_hidden = id(param) not in (self._not_hidden or ()) and not _is_named_for_adamw(name)
        return "muon" if is_hidden and _is_matrix(param) else "adamw"

    def _warn_of_a_whole_model(self, chosen: set[str]) -> None:
        """Matrices alone were picked by the program, as for torch's Muon. With vectors, they were not."""
        had_both, self._chosen_by_shape = len(self._chosen_by_shape) > 1, self._chosen_by_shape | chosen
        if len(self._chosen_by_shape) > 1 and not had_both:
            warnings.warn(
                "Without model= or names, embeddings and heads cannot be told from hidden matrices, and get "
                "Muon too. Pass model=, or give each group an 'algorithm'.",
                stacklevel=1,
            )


def _is_matrix(param: torch.Tensor) -> bool:
    """Neither a gain of shape [1, width] nor a depthwise kernel, [channels, 1, ...], mixes features."""
    return (
        not nn.parameter.is_lazy(param) and sum(size > 1 for size in param.shape) >= 2 and param.shape[1] > 1
    )


def _is_named_for_adamw(name: str) -> bool:
    return _NOT_HIDDEN.search(name.replace("_orig_mod.", "")) is not None


def _not_hidden(model: nn.Module, vocabulary: int) -> set[int]:
    """Return the ids of the model's embeddings, heads, biases and gains."""
    modules: list[Any] = list(model.modules())
    embeddings = [module for module in modules if isinstance(module, _EMBEDDINGS)]
    heads = [m.get_output_embeddings() for m in modules if hasattr(m, "get_output_embeddings")]
    named = list(model.named_parameters(remove_duplicate=False))
    found = [p for m in (*embeddings, *heads) if isinstance(m, nn.Module) for p in m.parameters()]
    found += [p for m in modules if type(m).__name__.endswith("Norm") for p in m.parameters(recurse=False)]
    found += [param for name, param in named if _is_named_for_adamw(name)]
    # Under any name, a last matrix with a row for each token is a head. A tied head is listed last too.
    last = [param for _, param in named if _is_matrix(param)][-1:]
    found += [param for param in last if len(param) == max(vocabulary_of(model), vocabulary)]
    return set(map(id, found))
