"""Cases that `make test` leaves to `make test-slow`. See docs/ci.md."""

import pytest


def slow(*cases):
    """For `parametrize`. A tuple holds the arguments of one case."""
    rows = (case if type(case) is tuple else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.slow) for row in rows]


def slow_among(names, *chosen):
    """Keeps the order of `names`."""
    assert set(chosen) <= set(names)
    return [slow(name)[0] if name in chosen else name for name in names]
