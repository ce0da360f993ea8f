"""No public tensor method or initializer crashes on a weight, loses a write, or gives another result."""

import multiprocessing

import pytest

from tests import warm
from tests.fp8 import sweep

# These are the operations that docs/fp8.md lists as errors.
REFUSED = {
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_", "t_"),
    *("transpose_", "unsqueeze_", "view", "share_memory_", "__dlpack__", "to_dlpack", "numpy write"),
    *("plain.set_(w)", "storage resize_", "storage of the base class"),
    *(name for name in sweep.RAW_ACCESS if name.startswith("plain.data = w")),
}


def run_sweep(kind, calls_per_name):
    """Return the verdicts by name. A child that dies is replaced, and the name that killed it is marked."""
    todo, verdicts = sweep.names(), {}
    while todo := [name for name in todo if name not in verdicts]:
        ours, theirs = multiprocessing.Pipe()
        child = warm.start(sweep.sweep, kind, todo, theirs, calls_per_name, daemon=True)
        theirs.close()
        name = todo[0]
        try:
            for _ in todo:
                name = ours.recv()
                verdicts[name] = ours.recv()
        except EOFError:
            child.join()
            verdicts[name] = [f"the process died with status {child.exitcode}"]
        child.join()
    return verdicts


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["held", "unowned", "plain"])
def test_every_method_gives_the_plain_result_or_a_documented_error(kind, monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    verdicts = run_sweep(kind, calls_per_name=4)
    wrong = {name: v for name, found in verdicts.items() for v in found if v not in ("same", "refused")}
    assert wrong == {}
    assert {name for name, found in verdicts.items() if "refused" in found} <= REFUSED
    assert sum("same" in found for found in verdicts.values()) > 500
