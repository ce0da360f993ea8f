"""FP8 weights whose tensor class and matmuls belong to another library."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.kernels import reference
from fp8_distopt.kernels.scales import scale_from_amax
from fp8_distopt.recipes import MX_BLOCK, Block, BlockwiseScaling, Recipe

_LARGEST_MULTIPLIER = 2.0**126
# The library multiplies by the reciprocal of a scale, and ours of that may differ in its last bit.
_SLACK = 2.0**-20


@dataclass(frozen=True)
class ForeignScaling(Recipe):
    """How the library scales a weight. It scales its layers' inputs itself.

    Args:
        power_of_two: Otherwise the amax lands exactly on the format's largest value.
        least_amax: A smaller amax counts as this.
        dictated: The library chooses the scale before each step, and is told the amax afterwards.
    """

    power_of_two: bool = True
    least_amax: float = 0.0
    dictated: bool = False

    @property
    def is_like_ours(self) -> bool:
        return self.power_of_two and not self.least_amax and not self.dictated


@dataclass(frozen=True)
class ForeignBlockwise(ForeignScaling):
    weight_block = BlockwiseScaling.weight_block


@dataclass(frozen=True)
class ForeignMXFP8(ForeignScaling):
    weight_block = MX_BLOCK


def foreign_scale(amax: torch.Tensor, max_exponent: int | torch.Tensor, top: torch.Tensor) -> torch.Tensor:
    """The scale that brings `amax` to `top`, or a power of two where `top` is 0."""
    exact = (top / amax).clamp(max=_LARGEST_MULTIPLIER).reciprocal()
    usable = (top > 0) & (amax > 0) & (amax < math.inf)
    return torch.where(usable, exact, scale_from_amax(amax, max_exponent))


class ForeignStorage(Fp8Storage, ABC):
    """The library's tensor shares `data` and `transposed`, and has copies of the scales in its own layout.

    It writes to all of them without telling anyone, so writes are found afterwards.
    """

    recipe: ForeignScaling

    @abstractmethod
    def publish(self) -> None:
        """Brings all that the library's matmuls read up to date, in place."""

    @abstractmethod
    def read_back(self) -> None:
        """Takes the bytes and the scales as the library's tensor has them now."""

    @abstractmethod
    def is_in_place(self) -> bool:
        """False if the library's tensor has been pointed at other memory."""

    @abstractmethod
    def shown_scale(self) -> torch.Tensor:
        """The library's copy of `scale`."""

    @abstractmethod
    def copies(self) -> list[torch.Tensor]:
        """What the library's tensor holds of the transpose, outside `transposed`."""

    @abstractmethod
    def dictation(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The multiplier to cast with, and the amax to raise. Each has one element, and may move."""

    @abstractmethod
    def initial_values(self) -> torch.Tensor | None:
        """What the weight was first cast from, if the library has kept that."""

    @abstractmethod
    def note_master(self) -> None:
        """An optimizer has taken `whole_values()` as the master."""

    def follow_writes(self) -> None:
        """Where the master no longer rounds to the weight, the weight's value replaces it."""
        old_scale = self.scale.clone()
        self.read_back()
        if self.master is None or not self.master.values.numel():
            return
        master, span = self.master.read(), self.master.span
        if not self.recipe.dictated and not torch.equal(self.scale, old_scale):
            # A small factor on the whole weight changes only its scale, and most masters would still fit.
            scaled = master * self.element_scales(self.scale / old_scale)[span]
            if torch.equal(self._reconciled(scaled, span), scaled):
                return self.master.write(scaled)
        if not torch.equal(kept := self._reconciled(master, span), master):
            self.master.write(kept)

    def whole_values(self) -> torch.Tensor:
        self.follow_writes()
        if self.master is None and (initial := self.initial_values()) is not None:
            flat = initial.to(self.data.device, torch.float32).reshape(-1)
            return self._reconciled(flat, slice(None)).view(self.data.shape)  # a load may have come since
        return super().whole_values()

    def cast_from(self, values: torch.Tensor) -> None:
        recipe = self.recipe
        if recipe.is_like_ours:
            super().cast_from(values)
            return self.publish()
        amax = _amax(values.float().abs(), recipe.weight_block)
        top = torch.full_like(amax, 0 if recipe.power_of_two else recipe.weight.max_value)
        scale = foreign_scale(amax.clamp(min=recipe.least_amax), recipe.weight.max_exponent, top)
        if recipe.dictated:  # the present scale stays, unless the values have outgrown it
            scale = torch.where(scale > self.scale * (1 + _SLACK), scale, self.scale)
            self.dictation()[1].clamp_(min=amax)
        self.cast_with(values, scale)

    def cast_with(self, values: torch.Tensor, scale: torch.Tensor) -> None:
        self.scale.copy_(scale.view(self.scale.shape))
        multipliers = reference.spread(self.scale, self.recipe.weight_block, self.data.shape).reciprocal()
        self.data.copy_(reference.encode(values.float() * multipliers, self.recipe.weight))
        if self.transposed is not None:
            self.transposed.copy_(self.data.t())
        self.publish()

    def _reconciled(self, master: torch.Tensor, span: slice) -> torch.Tensor:
        recipe, fmt = self.recipe, self.recipe.weight
        codes, scales = self.data.view(-1)[span], self.element_scales(self.scale)[span]
        weight = codes.view(fmt.dtype).float() * scales
        below, above = (reference.encode(master / scales * (1 + s), fmt) == codes for s in (-_SLACK, _SLACK))
        fits = below | above
        # A block of zeros has an arbitrary scale, under which small masters would fit. Only a scale that
        # does not follow the amax can have rounded a whole block away.
        if not (recipe.dictated or recipe.least_amax) or not bool(fits.all()):
            largest = _amax((self.data & 0x7F).float(), recipe.weight_block)
            fits &= self.element_scales(largest)[span] > 0
        # Where most got new values, as in a load, the rest fit by chance.
        replaced = int((~fits & (weight != 0)).sum()) * 2 > len(codes)
        return weight if replaced else torch.where(fits, master, weight)


def _amax(sizes: torch.Tensor, block: Block | None) -> torch.Tensor:
    return sizes.amax() if block is None else F.max_pool2d(sizes[None], tuple(block), ceil_mode=True)[0]
