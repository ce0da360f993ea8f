"""What a framework says about a parameter of a model that is split over ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8_distopt.precision import Precision


class Section(NamedTuple):
    """Only parameters of one section share a bucket."""

    name: str = ""
    held_back: bool = False  # its gradients stay whole on this rank until the sum is asked for
    loose: bool = False  # they even stay in `param.grad`, as ordinary tensors, until then
    precision: Precision | None = None  # in place of its groups'
    gather_dtype: torch.dtype | None = None  # its weights keep only the bits that this dtype carries


@dataclass(frozen=True)
class Marks:
    """
    Args:
        section: Keeps its bucket apart from those of other sections.
        in_norm: False if the global norm counts a copy on another rank instead.
        tied: A rank with other parameters has a copy, which must get the same bits.
        main_grad: `param.main_grad` shows its gradient in the bucket. Under `shard_grads` it is held back.
        fused: Others add into `main_grad` behind autograd's back, so it starts from zero.
    """

    section: Section = Section()  # noqa: RUF009
    in_norm: bool = True
    tied: bool = False
    main_grad: bool = False
    fused: bool = False
