"""Stochastic rounding as `kernels/formats.py` specifies it, in FP64 and with no code of any backend."""

import torch

from fp8_distopt.layout import CHUNK


def lowbias32(x):
    x %= 2**32
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    return x ^ x >> 16


def specified_noise(seed, stream=0):
    """Return the noise of each element, [chunks, CHUNK], as a fraction in [0, 1)."""
    firsts = [
        lowbias32(
            lowbias32(lowbias32(int(seed.steps[param_id]) + seed.salt) + param_id) + 3 * chunk_id + stream
        )
        for param_id, chunk_id in zip(seed.param_ids.tolist(), seed.chunk_ids.tolist(), strict=True)
    ]
    return ((torch.tensor(firsts)[:, None] + torch.arange(CHUNK) * 0x61C88647) % 2**32).double() / 2**32


def specified_rounding(exact, dtype, scale, noise):
    """Return the stored values that `noise` selects, and how close each choice was, in units of the gap."""
    if dtype == torch.bfloat16:  # the noise is added to the magnitude, which is then truncated
        gap = 2.0 ** (exact.abs().log2().floor() - 7)
        position = exact.abs() / gap + noise
        return position.floor() * gap * exact.sign(), (position - position.round()).abs()
    power = {torch.int16: 1, torch.int8: 2, torch.uint8: 4}[dtype]
    sign = exact.sign() if dtype == torch.int8 else 1
    scaled = exact * sign / scale
    low = (scaled ** (1 / power)).floor()
    excess = (scaled - low**power) / ((low + 1) ** power - low**power) - noise
    code = low + (excess > 0)
    return (code.clamp(min=1) if dtype == torch.uint8 else code) ** power * sign * scale, excess.abs()


def specified_bf16(exact, seed):
    """Return flat or chunked values, stochastically rounded to BF16."""
    noise = specified_noise(seed).view(-1)[: exact.numel()].view(exact.shape)
    return specified_rounding(exact.double(), torch.bfloat16, None, noise)[0].bfloat16()
