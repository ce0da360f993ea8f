"""The kernel of Megatron's precision-aware optimizer, which stores only the low 16 bits of a master."""

import torch

from tests.integrations.te.layer_kernels.multi_tensor import multi_tensor_adam


@torch.no_grad()
def multi_tensor_adam_param_remainder(chunk_size, skip, lists, *hyperparameters):
    """The weight is the master rounded to nearest, so a negative remainder means that it was rounded up."""
    grads, weights, first, second, remainders = lists
    masters = [
        (weight.view(torch.int16).int() * 2**16 + remainder).view(torch.float32)
        for weight, remainder in zip(weights, remainders, strict=True)
    ]
    multi_tensor_adam(chunk_size, skip, [grads, masters, first, second], *hyperparameters)
    for master, weight, remainder in zip(masters, weights, remainders, strict=True):
        low, high = master.view(-1).view(torch.int16).view(-1, 2).unbind(1)
        weight.view(torch.int16).view(-1).copy_(high + (low < 0))
        remainder.view(-1).copy_(low)


KERNELS = {"multi_tensor_adam_param_remainder": multi_tensor_adam_param_remainder}
