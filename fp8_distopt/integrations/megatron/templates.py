"""Finds the parameters in a model's sharded state dict.

NeMo's class uses it too, with the older megatron-core that NeMo needs. So it imports none of the adapter.
"""

from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch.utils.weak import WeakIdKeyDictionary

source_weight = WeakIdKeyDictionary()  # maps a dequantized copy in a sharded state dict to its weight


def templates_by_parameter(model_state: Any) -> dict[int, Any]:
    """Return the sharded tensors of a model's sharded state dict, keyed by the id of their parameter."""
    return {
        id(source_weight.get(value.data, value.data)): value
        for value in nested_values(model_state)
        if isinstance(value, ShardedTensor | ShardedTensorFactory) and value.data is not None
    }
