"""`ParamShard`: one parameter's state on this rank, for adapters that save it in another library's format."""

from dataclasses import dataclass

import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.state import parts
from fp8_distopt.optim.state.parts import Parts
from fp8_distopt.optim.state.sharded_state import ShardedState


@dataclass(frozen=True)
class ParamShard:
    """This rank holds a range of `elements`, counted in the memory order that `strides` gives."""

    _state: ShardedState
    _info: ParamInfo

    @property
    def elements(self) -> slice:
        return self._state.own_elements(self._info)

    @property
    def numel(self) -> int:
        return self.elements.stop - self.elements.start

    @property
    def strides(self) -> tuple[int, ...]:
        return self._info.strides

    @property
    def slots(self) -> tuple[str, ...]:
        """The state keys of its update rule."""
        return tuple(slot.name for slot in self._info.key.rule.slots)

    @property
    def replica(self) -> int:
        """Which copy of the state this rank has a shard of. It is 0 unless `shard_size` makes several."""
        return self._state.mesh.replicas.rank

    @property
    def is_quantized(self) -> bool:
        return self._info.fp8 is not None or self._info.external is not None

    @property
    def is_edited(self) -> bool:
        """Whether an FP8 weight has been written since its last step, and may not be its master's cast."""
        return self._info.fp8 is not None and self._info.fp8.edit is not None

    def values(self) -> Parts:
        """Decode this rank's elements of each state key. A result may be a view of the state."""
        return self._state.own_values(self._info)

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """Return this rank's elements of a tensor in the parameter's shape, as a view if that is possible."""
        info, dtype = self._info, torch.promote_types(whole.dtype, torch.float32)
        self.require_shape(whole)
        if type(whole) is torch.Tensor and whole.stride() == info.strides:
            return whole.as_strided((whole.numel(),), (1,))[self.elements].to(dtype)
        flat = torch.empty(whole.numel(), dtype=dtype, device=whole.device)  # `whole` may be FP8
        info.view(flat).copy_(whole)
        return flat[self.elements]

    def require_shape(self, whole: torch.Tensor) -> None:
        if whole.shape != (shape := self._info.param.shape):
            raise ConfigError(
                f"'{self._info.name}' has shape {tuple(shape)}, but its saved state has "
                f"{tuple(whole.shape)}. Load the state of the same model."
            )

    def scaling(self) -> Parts:
        """Copy a weight's scale, and any amax history, to the host. Empty unless its scaling is delayed."""
        described = parts.describe_scaling(self._info.fp8) or {}
        return parts.on_host(self._state.replicated_parts(self._info)) if described.get("delayed") else {}
