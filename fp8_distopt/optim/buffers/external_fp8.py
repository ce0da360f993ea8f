"""The plug-in point for quantized weights whose tensor class and matmuls belong to another library.

The one plug-in is for Transformer Engine. It is imported only once the program has imported that library.
"""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, cast

import torch

from fp8_distopt.comm.transport import Transport
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.weight import Fp8Weight


class ExternalWeight(ABC):
    """The codes and scales of one of the library's tensors.

    Unless it is an `ExternalFp8Storage`, the update kernel writes only FP32 masters, and the bucket's
    `WeightStorage` casts them. Weights then share a bucket only if they have the same `format_name`.
    """

    format_name = ""

    @abstractmethod
    def stored(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the codes that forward reads, and the scales in the form that `cast_with` takes."""

    @abstractmethod
    def dequantize(self, dtype: torch.dtype) -> torch.Tensor: ...

    @abstractmethod
    def unrounded_values(self) -> torch.Tensor:
        """Return the most precise values that this rank has of the whole weight. Do not modify them."""

    @abstractmethod
    def cast_from(self, values: torch.Tensor) -> None:
        """Quantize `values` into the tensor."""

    @abstractmethod
    def copy_from_tensor(self) -> None:
        """Take over the codes and scales that the library's tensor has now."""

    @abstractmethod
    def cast_with(self, values: torch.Tensor, scale: torch.Tensor) -> None:
        """Quantize `values` into the tensor with a given scale."""

    @abstractmethod
    def broadcast(self, transport: Transport) -> None:
        """Collective. Give every rank the codes and scales of rank 0."""


class ExternalFp8Storage(Fp8Storage, ExternalWeight):
    """An FP8 weight, which the update kernel casts."""

    @abstractmethod
    def scaling_rule(self) -> dict[str, Any]:
        """Describe, for a checkpoint, how its scales differ from this package's."""


class ExternalFp8Plugin(Protocol):
    """What a plug-in module provides."""

    bucket_storage: Callable[..., Any]  # builds the `WeightStorage` of a bucket
    attach: Callable[..., Callable[[], None]]  # connects layers to the gradient buckets; returns the undo

    def storage_of(self, tensor: torch.Tensor) -> ExternalWeight | None:
        """Wrap one of the library's quantized tensors. None for any other tensor, or an unsupported one."""

    def unsupported_reason(self, param: torch.Tensor, trainable: bool) -> str | None:
        """Say why the optimizer cannot hold `param`, as the rest of a sentence that starts with its name."""


def external_fp8_plugin() -> ExternalFp8Plugin | None:
    if "transformer_engine" not in sys.modules:
        return None
    return cast(ExternalFp8Plugin, importlib.import_module("fp8_distopt.integrations.transformer_engine"))


def external_storage_of(tensor: torch.Tensor) -> ExternalWeight | None:
    return library.storage_of(tensor) if (library := external_fp8_plugin()) else None


def storage_of(tensor: torch.Tensor) -> Fp8Storage | ExternalWeight | None:
    """Return the codes and scales of a quantized tensor, whichever library made it."""
    return tensor.fp8 if isinstance(tensor, Fp8Weight) else external_storage_of(tensor)
