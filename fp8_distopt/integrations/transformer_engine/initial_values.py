"""What a weight carries for its masters to start from: its initial values, or an earlier optimizer's."""

import warnings
from typing import Any

LEFT_MASTER = "_fp8_distopt_master"  # on the parameter, from one optimizer to the next


def drop_initial_values(tensor: Any) -> None:
    """Free what a weight's masters were made from, and warn if there was nothing but its codes."""
    was_left = vars(tensor).pop(LEFT_MASTER, None) is not None
    if hasattr(tensor, "clear_high_precision_init_val"):
        tensor.clear_high_precision_init_val()
    elif not was_left:
        warnings.warn(
            "The masters of Transformer Engine's weights start from their FP8 values, or their FP4 ones. To "
            "start from the exact ones, pass preserve_high_precision_init_val=True to quantized_model_init.",
            stacklevel=1,
        )
