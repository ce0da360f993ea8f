"""Runs the update rules over the buckets. Every decision is made on the device, and nothing is read back."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch

from fp8_distopt.optim.buffers.bucket import Bucket
from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer
from fp8_distopt.optim.buffers.param_table import Groups
from fp8_distopt.optim.options import Context
from fp8_distopt.optim.rules.hyperparameters import HyperparameterTable, read_group
from fp8_distopt.optim.rules.rule import Tables, UpdateRule
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales
from fp8_distopt.optim.weights.fp8_storage import Fp8WeightStorage
from fp8_distopt.runtime.profiler import phase


class Updater:
    """A kernel finds each chunk's coefficients in a table, so there is one launch per bucket.

    `last_norm` and `skipped_steps` are the 0-d counters that users see and checkpoints save.
    """

    def __init__(
        self, buffer: ParamAndGradBuffer, scales: Fp8Scales, groups: Groups, context: Context
    ) -> None:
        self._buffer, self._scales, self._world, self._kernels = (
            buffer,
            scales,
            context.mesh.world,
            context.kernels,
        )
        squares, device = buffer.squares, buffer.table.device
        self.rules = rules = cast(Sequence[UpdateRule], buffer.table.rules)
        widths = [len(read_group(rule, group, device)) for rule, group in zip(rules, groups, strict=True)]
        self._widths = dict(zip(rules, widths, strict=True))
        self._group_of = torch.tensor([info.group for info in buffer.table], dtype=torch.int32, device=device)
        self._sharing_scales = {
            bucket: bucket.weights
            for bucket in buffer.buckets
            if isinstance(bucket.weights, Fp8WeightStorage) and not bucket.key.local_scales
        }
        self.hyperparameters = HyperparameterTable(rules, widths, squares, context.graphs)
        self.hyperparameters.refresh(groups)
        self.last_norm = squares.new_zeros(())
        self.skipped_steps = squares.new_zeros((), dtype=torch.int64)

    def tensors(self) -> list[torch.Tensor]:
        return [self.hyperparameters.table, self._group_of, self.last_norm, self.skipped_steps]

    def run(
        self,
        norm: torch.Tensor,
        used: torch.Tensor,
        grad_scale: float | torch.Tensor,
        on_updated: Callable[[Bucket], None],
    ) -> None:
        """Collective. Update the parameters that `used` flags, unless `norm` is not finite."""
        self.last_norm.copy_(norm)
        finite = norm < math.inf
        self.skipped_steps.add_(~finite)
        active = used & finite
        self._buffer.steps.add_(active)
        tables = {rule: self._coefficients(rule, active, grad_scale) for rule in self._widths}

        def update(bucket: Bucket) -> None:
            rule = cast(UpdateRule, bucket.key.rule)
            with phase(rule.name, bucket.number):
                coefficients = tables[rule].to(bucket.formats.arithmetic)
                rule.update(
                    self._kernels, bucket, Tables(coefficients, self._buffer.steps, self._scales.table)
                )

        if self._sharing_scales:
            self._update_with_shared_scales(update)
        for bucket in reversed(self._buffer.buckets):  # the order in which forward needs them
            if bucket not in self._sharing_scales:
                update(bucket)
            on_updated(bucket)

    def _update_with_shared_scales(self, update: Callable[[Bucket], None]) -> None:
        """Cast with the old scales, agree on new ones, and cast again only where a scale has moved."""
        for weights in self._sharing_scales.values():
            weights.export_scales()
        self._scales.before_update()
        for bucket in reversed(self._sharing_scales):  # the norm has left the last gradients in the cache
            update(bucket)
        with phase("agree on scales"):
            self._scales.after_update(self._world)
        for bucket, weights in self._sharing_scales.items():
            with phase("recast", bucket.number):
                self._kernels.recast(bucket.shard, self._scales.table)
            weights.import_scales()

    def _coefficients(
        self, rule: UpdateRule, active: torch.Tensor, grad_scale: float | torch.Tensor
    ) -> torch.Tensor:
        columns = self.hyperparameters.table.index_select(0, self._group_of).unbind(1)
        lr, *settings = columns[: self._widths[rule]]
        own = rule.coefficients(lr, settings, self._buffer.steps.clamp(min=1))
        return torch.stack([active.to(lr.dtype), torch.ones_like(lr) * grad_scale, *own], dim=1)
