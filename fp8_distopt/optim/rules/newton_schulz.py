"""The Newton-Schulz iteration, which moves the singular values of a batch of matrices towards 1.

With the Gram matrix R = X X^T, a step is X <- (a + b R + c R^2) X. That is two oblong products and a square
one. The *Gram form* takes several steps on R alone, and applies their product to X once. It loses the
smallest eigenvalues of R to rounding, and each step amplifies that about tenfold. So it needs FP32, and it
starts again from X every few steps.

Tall matrices use X^T X and multiply from the right, so none is transposed in memory.
"""

from collections.abc import Callable, Sequence

import torch

from fp8_distopt.runtime import devices

Triple = tuple[float, float, float]
SumOverRanks = Callable[[torch.Tensor], object]

_GRAM_STEPS = 3  # the most between two restarts
_BAND_ROWS = 128  # of a symmetric product: narrower bands save arithmetic, but run slower
_MOST_BANDS = 8


def orthogonalize(
    x: torch.Tensor,
    coefficients: Sequence[Triple],
    eps: float,
    factor: float = 1.0,
    cut: tuple[int, SumOverRanks] | None = None,
) -> torch.Tensor:
    """Return `factor` times the result for `x`, which is [batch, rows, columns] and is overwritten.

    With `cut`, other ranks have the rest of each matrix along that dimension (0 or 1), and the function adds
    their tensors in place. It is then collective.
    """
    # The Gram matrix sums over `dim`: the dimension that is cut, or else the longer one.
    dim, sum_over_ranks = cut or (int(x.shape[1] <= x.shape[2]), lambda _: None)
    side, length = x.shape[2 - dim], x.shape[1 + dim]
    # By rows first, because one long FP32 sum on a CPU is off by percents, and too small a norm diverges.
    squares = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32).square_().sum(1, True)
    sum_over_ranks(squares)
    x = x.div_(squares.sqrt_().clamp_(min=eps))
    if coefficients:
        a, b, c = coefficients[-1]
        coefficients = [*coefficients[:-1], (a * factor, b * factor, c * factor)]
    else:
        x.mul_(factor)

    for run in _runs(coefficients, _GRAM_STEPS if x.dtype == torch.float32 and length > 1.5 * side else 1):
        gram = _symmetric(x, x.mT) if dim else _symmetric(x.mT, x)
        sum_over_ranks(gram)
        identity_part, rest = _polynomial(gram, run)
        x = torch.baddbmm(x, *((rest, x) if dim else (x, rest)), beta=identity_part)
    return x


def _runs(coefficients: Sequence[Triple], most: int) -> list[Sequence[Triple]]:
    """Cut the steps into runs. The first is the shortest, since R then has its smallest eigenvalues."""
    ends = range(len(coefficients), 0, -most)
    return [coefficients[max(end - most, 0) : end] for end in reversed(ends)]


def _polynomial(gram: torch.Tensor, run: Sequence[Triple]) -> tuple[float, torch.Tensor]:
    """Return s and M such that the steps of `run` multiply X by s + M. All these matrices commute."""
    (a, b, c), *later = run
    step = _symmetric(gram, gram, gram, b, c)
    identity_part, rest = a, step
    for next_a, b, c in later:
        half = _symmetric(step, gram, gram, a)
        gram = _symmetric(step, half, half, a)
        a, step = next_a, _symmetric(gram, gram, gram, b, c)
        identity_part, rest = (
            a * identity_part,
            _symmetric(step, rest, rest, a).add_(step, alpha=identity_part),
        )
    return identity_part, rest


def _symmetric(
    left: torch.Tensor,
    right: torch.Tensor,
    addend: torch.Tensor | None = None,
    beta: float = 0.0,
    alpha: float = 1.0,
) -> torch.Tensor:
    """Return `beta * addend + alpha * left @ right`, which must be symmetric.

    Where arithmetic costs far more than copies, it is computed in bands of rows, each from the diagonal on,
    and those are mirrored. That is on a CPU, unless its BF16 units do the work.
    """
    side, device = left.shape[1], left.device
    is_fast = not devices.is_host(device) or (
        left.dtype == torch.bfloat16 and devices.multiplies_bf16_quickly(device)
    )
    bands = 1 if is_fast else min(side // _BAND_ROWS, _MOST_BANDS)

    def product(rows: slice, columns: slice) -> torch.Tensor:
        if addend is None:
            return torch.bmm(left[:, rows], right[:, :, columns])
        return torch.baddbmm(
            addend[:, rows, columns], left[:, rows], right[:, :, columns], beta=beta, alpha=alpha
        )

    if bands < 2:
        return product(slice(None), slice(None))
    result, height = left.new_empty(len(left), side, side), -(-side // (16 * bands)) * 16
    for top in range(0, side, height):
        rows = slice(top, top + height)
        result[:, rows, top:] = band = product(rows, slice(top, None))
        result[:, rows.stop :, rows] = band[:, :, height:].mT
    return result
