"""The kernels of Megatron's own optimizer, which the tests compare with. torch's AdamW does the update."""

import torch
from torch.optim.adamw import adamw


@torch.no_grad()
def multi_tensor_l2norm(chunk_size, skip, lists, per_tensor=False):
    norms = torch.stack([torch.linalg.vector_norm(tensor, dtype=torch.float64) for tensor in lists[0]])
    return norms.norm().float().reshape(1), norms.float()


@torch.no_grad()
def multi_tensor_scale(chunk_size, skip, lists, factor):
    for source, target in zip(*lists, strict=True):
        target.copy_(source * factor)


@torch.no_grad()
def multi_tensor_adam(chunk_size, skip, lists, lr, beta1, beta2, eps, step, decoupled, corrected, decay):
    assert decoupled and corrected
    grads, params, first, second, *masters = lists
    masters = masters[0] if masters else params
    adamw(
        [master.view(-1) for master in masters],
        [grad.float().view(-1) for grad in grads],
        [moment.view(-1) for moment in first],
        [moment.view(-1) for moment in second],
        [],
        [torch.tensor(step - 1.0) for _ in params],
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=lr,
        weight_decay=decay,
        eps=eps,
        maximize=False,
    )
    for param, master in zip(params, masters, strict=True):
        param.copy_(master)


KERNELS = {f.__name__: f for f in (multi_tensor_l2norm, multi_tensor_scale, multi_tensor_adam)}
KERNELS["multi_tensor_scale_tensor"] = multi_tensor_scale
