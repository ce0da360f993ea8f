"""A training iteration that turns into a CUDA graph."""

from collections.abc import Callable

import torch

from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.runtime import devices

# They compile the kernels and open the communicators, which a capture cannot do. They are real steps.
EAGER_ITERATIONS = 3


class GraphedIteration:
    """`iteration` must read its inputs from tensors that never move, and return its loss."""

    def __init__(
        self, iteration: Callable[[], torch.Tensor], optimizer: DistributedAdam, device: torch.device
    ) -> None:
        self._iteration, self._optimizer, self._device = iteration, optimizer, device
        self._eager_left = EAGER_ITERATIONS
        self._captured: tuple[Callable[[], None], torch.Tensor] | None = None

    def __call__(self) -> torch.Tensor:
        if self._eager_left:
            self._eager_left -= 1
            return devices.warm_up(self._iteration, self._device)
        if self._captured is None:
            self._optimizer.wait_for_params()
            self._captured = devices.capture(self._iteration, self._device)
        replay, loss = self._captured
        replay()
        return loss.clone()

    def reset(self) -> None:
        devices.synchronize(self._device)
        self._captured = None
