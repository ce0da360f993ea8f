"""A model that was built for a checkpoint has no values until that is loaded, and must not be used."""

from pathlib import Path
from typing import Any

from torch import nn

from fp8_distopt.errors import UsageError

MANIFEST = "fp8_distopt.json"


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).is_file()


class AwaitedLoad:
    """Refuses forward until `load_checkpoint` has called `end`."""

    def __init__(self, model: nn.Module, path: Path) -> None:
        self._path = path
        holders = (module for module in model.modules() if list(module.parameters(recurse=False)))
        self._hooks = [module.register_forward_pre_hook(self.require_done) for module in (model, *holders)]

    def require_done(self, *_hook_arguments: Any) -> None:
        if self._hooks:
            raise UsageError(
                f"The model has no values yet, since init_from names the checkpoint '{self._path}'. "
                "Call load_checkpoint() with it, the model and the optimizer first."
            )

    def end(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
