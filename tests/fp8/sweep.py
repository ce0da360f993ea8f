"""Calls every public tensor method and initializer on a weight, and on a plain tensor with the same values.

`sweep` runs in a child process, and reports each name before it is tried, so that a crash names its cause.
"""

import copy
import inspect
import io
import pickle
import warnings

import torch
from torch import nn

import fp8_distopt as fd

SIZE = 16


def other(seed=1):
    return torch.rand(SIZE, SIZE, generator=torch.Generator().manual_seed(seed)) + 0.25


def argument_lists():
    """A method is tried with each list, and compared for the first few that a plain tensor accepts."""
    rows, index, mask = torch.tensor([1, 5]), torch.eye(SIZE, dtype=torch.long)[:2], other() > 0.7
    vector, batch = other()[0], other()[None]
    return [
        *([], [other()], [0.5], [other(), other(2)], [0.25, 0.75], [0], [1], [0, 1], [2, 0, 0.5], [0, 1, 4]),
        *([mask], [mask, 0.5], [mask, other()], [0, rows], [0, rows, 0.5], [0, rows, other()[:2]]),
        *([0, index], [0, index, other()], [0, index, other(), "sum"], [0, rows, other()[:2], "mean"]),
        *([rows, vector[:2]], [(rows,), vector], [vector, vector], [batch, batch], [other(), 0.5], [rows]),
        *([(SIZE, SIZE)], [(4, 4), (1, 2)], [(1, 0)], [torch.int32], [torch.float64], ["cpu"], [True], [3]),
        *([abs], [other(), max], [other(), other(2), max], [0, (4, 4)], [mask, other(), 0], [other(), 0, 0]),
    ]


def names():
    operators = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
    special = [f"__{kind}{name}__" for name in operators for kind in ("", "i", "r")]
    special += ["__getitem__", "__setitem__", "__array__", "__dlpack__", "__neg__", "__abs__", "__len__"]
    methods = [name for name in dir(torch.Tensor) if not name.startswith("_") or name in special]
    initializers = [
        name for name, value in vars(nn.init).items() if inspect.isfunction(value) and name[0] != "_"
    ]
    return [*methods, *(f"init.{name}" for name in initializers), *RAW_ACCESS]


def assign_to_plain(tensor):
    plain = torch.zeros(SIZE, SIZE)
    plain.data = tensor.data
    return plain


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


RAW_ACCESS = {
    "plain.data = w, add": lambda t: assign_to_plain(t) + 1,
    "plain.data = w, clone": lambda t: assign_to_plain(t).clone(),
    "plain.data = w, zero_": lambda t: assign_to_plain(t).zero_(),
    "plain.data = w, tolist": lambda t: assign_to_plain(t).tolist(),
    "plain.data = w, numpy": lambda t: assign_to_plain(t).numpy(),
    "plain.data = w, save": lambda t: saved(assign_to_plain(t)),
    "plain.data = w, share": lambda t: assign_to_plain(t).share_memory_(),
    "plain.set_(w)": lambda t: torch.zeros(1).set_(t.detach()) + 1,
    "to_dlpack": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t.detach())) + 1,
    "numpy write": lambda t: t.detach().numpy().fill(2),
    "storage item": lambda t: t.storage().__setitem__(3, 7.0),
    "storage fill_": lambda t: t.storage().fill_(2).tolist(),
    "storage bytes": lambda t: t.untyped_storage().fill_(0).nbytes(),
    "storage tensor": lambda t: torch.empty(0).set_(t.untyped_storage()).mul_(2),
    "storage shared": lambda t: t.untyped_storage().share_memory_().nbytes(),
    "storage resize_": lambda t: t.untyped_storage().resize_(4 * SIZE * SIZE).nbytes(),
    "storage of the base class": lambda t: torch.Tensor.untyped_storage(t).fill_(0).nbytes(),
    "save": lambda t: saved(t.detach()),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "copy": copy.copy,
    "asarray": lambda t: torch.asarray(t.detach(), copy=True),
    "Tensor(w)": lambda t: torch.Tensor(t.detach()) + 1,
    "DLPack device": lambda t: t.__dlpack_device__(),
}


def call(name, tensor, arguments):
    torch.manual_seed(0)
    if name in RAW_ACCESS:
        return RAW_ACCESS[name](tensor)
    if name.startswith("init."):
        return getattr(nn.init, name.removeprefix("init."))(tensor, *arguments)
    attribute = getattr(tensor, name)
    return attribute(*arguments) if callable(attribute) else attribute


# Their results are addresses, uninitialized memory, objects without equality, or depend on the class.
UNCOMPARED = (
    "data_ptr",
    "storage",
    "new",
    "is_set_to",
    "register_",
    "as_subclass",
    "hash_tensor",
    "__dlpack__",
)


WITHOUT_AUTOGRAD = {"apply_", "map_", "map2_", "numpy", "resize_", "resize_as_", "__array__", "__dlpack__"}


def compare(name, layer, optimizer, values, arguments):
    """Return None if a plain tensor rejects the call, and otherwise "same", "refused" or what went wrong."""
    weight, plain = layer.weight, nn.Parameter(values.clone())
    target, twin = (weight.data, plain.data) if name in WITHOUT_AUTOGRAD else (weight, plain)
    try:
        expected = call(name, twin, copy.deepcopy(arguments))
    except Exception:
        return None
    try:
        result, verdict = call(name, target, arguments), "same"
    except Exception:
        result, expected, plain, verdict = None, None, values, "refused"
    try:
        if verdict == "same" and not any(word in name for word in UNCOMPARED):
            assert_same(result, expected)
        assert_same(weight, plain)
        master = optimizer.full_state(layer.weight)["master"] if optimizer else weight.fp8.unrounded_values()
        assert_same(master, plain)
    except fd.UsageError:  # a plain parameter has changed its shape under the optimizer
        return "refused"
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:200]}"
    return verdict


def assert_same(actual, expected):
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        actual = actual.dequantize() if isinstance(actual, fd.Fp8Weight) else actual.detach().to_dense()
        torch.testing.assert_close(actual, expected.detach().to_dense(), equal_nan=True)
    elif hasattr(expected, "shape") or isinstance(expected, float):
        torch.testing.assert_close(actual, expected, equal_nan=True)
    else:
        assert actual == expected


def fresh(kind, values):
    layer = nn.Linear(SIZE, SIZE, bias=False)
    layer.weight.data.copy_(values)
    if kind != "plain":
        fd.convert_to_fp8(layer)
    return layer, None if kind == "unowned" else fd.DistributedAdam(layer.parameters(), kernels="torch")


def sweep(kind, todo, connection, calls_per_name):
    warnings.simplefilter("ignore")
    values = (other(3) - 0.3).to(torch.float8_e4m3fn).float()  # FP8 holds them, so reads are exact
    layer, optimizer = fresh(kind, values)
    lists = argument_lists()
    for name in todo:
        connection.send(name)
        verdicts = []
        for arguments in [[]] if name in RAW_ACCESS else lists:
            with torch.no_grad():
                verdict = compare(name, layer, optimizer, values, arguments)
            if verdict is not None:
                verdicts.append(verdict)
                if verdict != "same" or name in RAW_ACCESS or name.endswith(("_", "load")) or "." in name:
                    layer, optimizer = fresh(kind, values)
            if len(verdicts) == calls_per_name:
                break
        connection.send(verdicts)
