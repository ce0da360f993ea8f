"""Cases that `make test` leaves to `make test-slow`. See docs/ci.md."""

import itertools

import pytest


def slow(*cases):
    """For `parametrize`. A tuple holds the arguments of one case."""
    rows = (case if type(case) is tuple else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.slow) for row in rows]


def slow_among(names, *chosen):
    """Keeps the order of `names`."""
    assert set(chosen) <= set(names)
    return [slow(name)[0] if name in chosen else name for name in names]


def product(*axes, slow_if):
    """Every combination of the axes' values, which may carry marks. Those that `slow_if` picks are slow."""
    cases = []
    for row in itertools.product(
        *([v if hasattr(v, "marks") else pytest.param(v) for v in axis] for axis in axes)
    ):
        values, marks = [each.values[0] for each in row], [mark for each in row for mark in each.marks]
        cases.append(pytest.param(*values, marks=marks + [pytest.mark.slow] * slow_if(*values)))
    return cases
