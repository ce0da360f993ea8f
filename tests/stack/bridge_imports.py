"""Imports Megatron-Bridge without the packages that only its other models and its loggers use."""

import importlib
import sys
from abc import ABCMeta
from importlib.machinery import ModuleSpec
from types import ModuleType

UNUSED = (
    "datasets diffusers hydra megatron.energon modelopt nvidia_resiliency_ext torch.utils.tensorboard "
    "torchvision webdataset"
)


class _PlaceholderType(ABCMeta):
    def __getattr__(cls, name):
        return _placeholder(name)


class _Placeholder(metaclass=_PlaceholderType):
    """Serves as a base class, an annotation or a decorator."""

    def __new__(cls, *args, **kwargs):
        return args[0] if len(args) == 1 and callable(args[0]) else object.__new__(cls)

    def __init__(self, *args, **kwargs):
        pass

    def __class_getitem__(cls, key):
        return cls

    def __call__(self, decorated):
        return decorated


def _placeholder(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return _PlaceholderType(name, (_Placeholder,), {})


class _UnusedPackages:
    @classmethod
    def find_spec(cls, name, path, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in UNUSED.split()):
            return ModuleSpec(name, cls, is_package=True)
        return None

    @staticmethod
    def create_module(spec):
        return ModuleType(spec.name)

    @staticmethod
    def exec_module(module):
        module.__getattr__ = _placeholder


def load():
    # These two probe for some of the same packages, and must find them absent.
    for module in (
        "megatron.training.training",
        "transformers.modeling_utils",
        "transformers.processing_utils",
    ):
        importlib.import_module(module)
    if _UnusedPackages not in sys.meta_path:
        sys.meta_path.insert(0, _UnusedPackages)
    importlib.import_module("megatron.bridge")
