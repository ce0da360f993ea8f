"""The numbers that define the low-precision formats of state and gradients, in every back end.

Scaled formats have one FP32 scale per chunk:

    int16 master        code * scale            a power of two, so that unmoved values keep their codes
    int8 first moment   code * |code| * scale   the largest magnitude gets code 127
    uint8 second moment code^4 * scale          the largest gets 255, and only a zero gets 0

Stochastic rounding picks between the two neighbouring *values*, so it is unbiased whatever the code's power.
"""

import torch

from fp8_distopt.layout import CHUNK

# The columns of a shard's `state_scales` under Adam.
MASTER, EXP_AVG, EXP_AVG_SQ = range(3)
STATE_SCALES = 3

INT16_MAX_EXPONENT = 14
INT16_CARRY = 0x1FF  # into the exponent, just above 32767 / 16384
EXP_AVG_TOP = 127
EXP_AVG_SQ_TOP = 255
SMALLEST_SCALE = 2.0**-126

# A chunk's first element gets the noise mix(mix(mix(step + salt) + parameter) + 3 * place + stream), and each
# next one GOLDEN more. So each element's is uniform, at the cost of an addition. mix is Chris Wellons's
# public-domain "lowbias32". A stream is one of the columns above; gradients use 0.
MIX_FIRST, MIX_SECOND, GOLDEN = 0x7FEB352D, 0x846CA68B, 0x61C88647

# Every FP8 matrix's width is a multiple of this, so that many elements in a row share a block.
GRANULE = 16


def salt(*numbers: int) -> int:
    """Tells apart the roundings of gradients within one step. Adam's own salt is 0."""
    value = 1
    for number in numbers:
        value = (value * MIX_FIRST + number + 1) * MIX_SECOND % (2**31 - 1)
    return value


def fp8_wire_bytes(chunks: int) -> int:
    """Of a shard on the wire: its E4M3 codes, one FP32 scale per chunk, and padding to 16 bytes."""
    return chunks * CHUNK + -(-chunks // 4) * 16


def fp8_wire_spans(row: torch.Tensor, chunks: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes [chunks, CHUNK] of a shard on the wire, and the bytes of its scales."""
    return row.narrow(0, 0, chunks * CHUNK).view(chunks, CHUNK), row.narrow(0, chunks * CHUNK, 4 * chunks)


def fp8_wire_parts(row: torch.Tensor, chunks: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same, with the scales [chunks] in FP32."""
    codes, scale_bytes = fp8_wire_spans(row, chunks)
    return codes, scale_bytes.view(torch.float32)
