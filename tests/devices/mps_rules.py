"""What MPS has and lacks, read from the sources that the installed torch ships."""

import ast
import re
from functools import cache, partial
from pathlib import Path

import torch
import torchgen
import yaml
from torch._guards import active_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_distopt.fp8.wrapper_tensor import WrapperTensor

TORCH = Path(torch.__file__).parent
_PYTHON_NAMES = {"Byte": "uint8", "Char": "int8", "ComplexHalf": "chalf", "ComplexFloat": "cfloat"}
_FAILURE_LISTS = ("UNIMPLEMENTED_XFAILLIST", "ON_MPS_XFAILLIST", "MACOS_BEFORE_14_4_XFAILLIST")


class NotOnMpsError(AssertionError):
    pass


@cache
def dtypes():
    """Return the dtypes that torch's Metal kernels are built for."""
    header = (TORCH / "include/c10/metal/common.h").read_text()
    names = re.findall(r"_\((\w+), \d+[,)]", header)
    return {getattr(torch, _PYTHON_NAMES.get(name, name.lower())) for name in names}


@cache
def kernels():
    """Return each operator's dispatch keys. A structured operator has those of its delegate."""
    source = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(source.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}

    def keys(entry):
        own = {key for listed in entry.get("dispatch", ()) for key in listed.split(", ")}
        if delegate := entry.get("structured_delegate"):
            return own | keys(by_name[delegate])
        return own if own or "structured" in entry else {"CompositeImplicitAutograd"}

    return {name: keys(entry) for name, entry in by_name.items()}


@cache
def known_failures():
    """Map operators to the dtypes for which torch's tests expect a failure on MPS. None means all."""
    tree, failures = ast.parse((TORCH / "testing/_internal/common_mps.py").read_text()), {}
    for function in ast.walk(tree):
        if not isinstance(function, ast.FunctionDef) or function.name != "mps_ops_modifier":
            continue
        for node in function.body:
            target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
            if getattr(target, "id", None) not in _FAILURE_LISTS:
                continue
            for key, value in zip(node.value.keys, node.value.values, strict=True):
                name = key.value.removeprefix("nn.functional.").replace(".", "_")
                failures[name] = (
                    {getattr(torch, e.attr) for e in value.elts} if hasattr(value, "elts") else None
                )
    return failures


def _with_numbers_wrapped(func, args):
    """Wrap scalars as tensors again. A dispatch mode gets them unwrapped, which few operators accept."""
    if torch._C._should_allow_numbers_as_tensors(func._opname):
        return args
    return [
        torch.tensor(arg, dtype=torch.result_type(_tensors(args)[0], arg))
        if isinstance(arg, int | float) and isinstance(declared.type, torch.TensorType)
        else arg
        for arg, declared in zip(args, func._schema.arguments, strict=False)
    ]


def _tensors(values):
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def _require_dtypes(func, used):
    if lacking := used - dtypes():
        raise NotOnMpsError(f"{func} uses {lacking.pop()}, which MPS lacks")


def _composite_key(func, used):
    """Return the composite dispatch key that MPS would use, or None if it has its own kernel."""
    name = func.name().removeprefix("aten::")
    keys = kernels().get(name, set())
    if "MPS" not in keys and "CompositeImplicitAutograd" in keys:
        return "CompositeImplicitAutograd"
    failing = known_failures().get(name.partition(".")[0].rstrip("_"), set())
    if failing is None or failing & used:
        raise NotOnMpsError(f"torch's tests list {func} on {used} as failing on MPS")
    if "MPS" in keys:
        return None
    if composite := next((key for key in keys if key.startswith("Composite")), None):
        return composite
    raise NotOnMpsError(f"{func} has no kernel for MPS")


class OnlyWhatMpsHas(TorchDispatchMode):
    """Enforces MPS's limits on tensors of any device. `passed` records the operators and their dtypes."""

    def __init__(self):
        super().__init__()
        self.passed, self._depth = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if any(issubclass(kind, WrapperTensor) for kind in types):
            return NotImplemented  # the subclass runs first, and its operators come here
        used, run = {tensor.dtype for tensor in _tensors((*args, *kwargs.values()))}, func
        if (func, frozenset(used)) not in self.passed:
            _require_dtypes(func, used)
            composite = _composite_key(func, used)
            if composite and used and not func.is_view and not active_fake_mode():
                run = partial(self._look_inside, func, composite)
        result = run(*(_with_numbers_wrapped(func, args) if self._depth else args), **kwargs)
        _require_dtypes(func, {tensor.dtype for tensor in _tensors([result])})
        self.passed.add((func, frozenset(used)))
        return result

    def _look_inside(self, func, composite, *args, **kwargs):
        """Check the operators that a composite kernel calls, too."""
        self._depth += 1
        try:
            with self:
                return func._op_dk(getattr(torch._C.DispatchKey, composite), *args, **kwargs)
        finally:
            self._depth -= 1
