"""The kernels of `GroupedLinear`, which holds Megatron's experts. An expert may get no tokens."""

import torch

from tests.integrations.te import kernels


def split_quantize(tensor, splits, quantizers, **options):
    parts = zip(tensor.split([int(rows) for rows in splits]), quantizers, strict=True)
    return [part if q is None or not len(part) else kernels.quantize(part, q) for part, q in parts]


@torch.no_grad()
def te_general_grouped_gemm(a, trans_a, b, trans_b, out, dtype, splits, biases, _, single_output, *more):
    _, is_backward, _, _, accumulate, *_ = more
    if single_output:
        out = out[0].flatten(0, -2).split([int(rows) for rows in splits])
    for n, target in enumerate(out):
        bias = biases[n] if biases[n].numel() else None
        if b[n].size(0):
            rest = None, None, None, is_backward, None, None, accumulate, None
            _, grad, *_ = kernels.generic_gemm(a[n], trans_a, b[n], trans_b, target, None, dtype, bias, *rest)
        else:
            grad = torch.zeros(())
            if not accumulate:
                target.zero_()
        if is_backward and bias is not None:
            bias.copy_(grad)
    return biases


@torch.no_grad()
def _resize_groups(source, target, source_rows, target_rows):
    """Copy each group's rows, adding zeros or dropping the padding."""
    for old, new in zip(source.split(list(source_rows)), target.split(list(target_rows)), strict=True):
        new[: len(old)] = old[: len(new)]
        new[len(old) :] = 0


KERNELS = {
    "split_quantize": split_quantize,
    "te_general_grouped_gemm": te_general_grouped_gemm,
    "fused_multi_row_padding": _resize_groups,
    "fused_multi_row_unpadding": _resize_groups,
    "get_num_cublas_streams": lambda: 1,
}
