"""The optimizer: one engine with five phases, and the classes that drive it. Start with `engine.py`."""

import sys

from fp8_distopt.optim.state import model_state

# Models that release 0.1.0 pickled during training name their state dict hook by this path.
sys.modules[f"{__name__}.model_hooks"] = model_state
