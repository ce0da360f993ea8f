"""Counts the bytes of the storages that tensor operations allocate, for as long as those live."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def storages(tree):
    plain = (leaf for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
    return {t.untyped_storage()._cdata: t.untyped_storage() for t in plain if not t.is_meta}


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.now = self.peak = self.total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        old = storages((args, kwargs))
        for address, storage in storages(result).items():
            if address not in old:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.now += nbytes
        self.total += max(nbytes, 0)
        self.peak = max(self.peak, self.now)
