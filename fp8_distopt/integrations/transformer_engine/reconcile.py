"""Finds what Transformer Engine has written to an FP8 weight, by comparing its codes with its masters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.integrations.transformer_engine.scaling import TeScaling
from fp8_distopt.kernels import reference
from fp8_distopt.recipes import Block

# TE multiplies by the reciprocal of a scale, and our reciprocal of that may differ in its last bit.
SLACK = 2.0**-20

Read = Callable[[], torch.Tensor]


class Masters(NamedTuple):
    """The flat masters of the elements `span` of one band of a weight."""

    band: Fp8Storage
    span: slice
    read: Read


def reconciled(recipe: TeScaling, bands: Sequence[Fp8Storage], masters: Sequence[Masters]) -> list[Read]:
    """For each of `masters`, return a function that gives those that still round to their codes, and the
    weight's value elsewhere. `bands` are all of the weight's.
    """
    misfits = changed = total = 0
    for each in masters:
        _, weight, fits = _compare(each)
        counts = torch.stack([(~fits).sum(), (~fits & (weight != 0)).sum()]).tolist()
        misfits, changed, total = misfits + counts[0], changed + counts[1], total + len(fits)
    # A block of zeros has an arbitrary scale, under which small masters would fit. Only a scale that
    # does not follow the amax can have rounded a whole block away.
    drops_zero_blocks = not (recipe.delayed or recipe.least_amax) or misfits > 0
    is_zero = recipe.weight_block is None and not any(bool((band.data & 0x7F).any()) for band in bands)
    # Where most got new values, as in a load, the rest fit by chance.
    is_replaced = changed * 2 > total or (drops_zero_blocks and is_zero)

    def read(each: Masters) -> torch.Tensor:
        master, weight, fits = _compare(each)
        if drops_zero_blocks and recipe.weight_block is not None:
            largest = amax((each.band.data & 0x7F).float(), recipe.weight_block)
            fits &= each.band.element_scales(largest)[each.span] > 0
        return weight if is_replaced else torch.where(fits, master, weight)

    return [partial(read, each) for each in masters]


def amax(sizes: torch.Tensor, block: Block | None) -> torch.Tensor:
    return sizes.amax() if block is None else F.max_pool2d(sizes[None], tuple(block), ceil_mode=True)[0]


def _compare(masters: Masters) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the masters, the weight's values, and where the former round to the latter."""
    band, span, master, fmt = masters.band, masters.span, masters.read(), masters.band.recipe.weight
    codes, scales = band.data.view(-1)[span], band.element_scales(band.scale)[span]
    below, above = (reference.encode(master / scales * (1 + s), fmt) == codes for s in (-SLACK, SLACK))
    return master, codes.view(fmt.dtype).float() * scales, below | above
