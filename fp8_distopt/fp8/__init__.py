"""FP8 weights, the linear layer that multiplies them, and model conversion."""
