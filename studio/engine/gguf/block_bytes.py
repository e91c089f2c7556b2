"""The bytes of ggml's block types. Each packer takes levels with a row for each block, then its scales."""

from collections.abc import Callable

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor


def _half(x: Tensor) -> Tensor:
    return x.half().view(torch.uint8)


def _fields(q: Tensor, bits: int, stride: int) -> Tensor:
    """Fills each byte, from its low end, with the low `bits` of values that lie `stride` apart."""
    parts = (q & (2**bits - 1)).to(torch.uint8).view(len(q), -1, 8 // bits, stride)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=q.device)[:, None]
    return (parts << shifts).sum(2, dtype=torch.uint8).flatten(1)


def _five_bits(q: Tensor) -> list[Tensor]:
    return [_fields(q >> 4, 1, 1), _fields(q, 4, 16)]


def _k_scales(scale_unit: Tensor, min_unit: Tensor, scales: Tensor, mins: Tensor) -> list[Tensor]:
    """Sixteen six-bit numbers in twelve bytes: the last four of each kind are split in two."""
    first_scales, last_scales = scales.to(torch.uint8).chunk(2, 1)
    first_mins, last_mins = mins.to(torch.uint8).chunk(2, 1)
    return [
        _half(scale_unit),
        _half(min_unit),
        first_scales | (last_scales >> 4 << 6),
        first_mins | (last_mins >> 4 << 6),
        (last_scales & 15) | (last_mins << 4),
    ]


def _q6_k(q: Tensor, unit: Tensor, multiple: Tensor) -> list[Tensor]:
    q = q + 32
    return [_fields(q, 4, 64), _fields(q >> 4, 2, 32), multiple.to(torch.int8).view(torch.uint8), _half(unit)]


PACKERS: dict[Type, Callable[..., list[Tensor]]] = {
    Type.Q4_0: lambda q, scale: [_half(scale), _fields(q + 8, 4, 16)],
    Type.Q5_0: lambda q, scale: [_half(scale), *_five_bits(q + 16)],
    Type.Q5_1: lambda q, scale, offset: [_half(scale), _half(offset), *_five_bits(q)],
    Type.Q8_0: lambda q, scale: [_half(scale), q.view(torch.uint8)],
    Type.Q4_K: lambda q, *scales: [*_k_scales(*scales), _fields(q, 4, 32)],
    Type.Q5_K: lambda q, *scales: [*_k_scales(*scales), _fields(q >> 4, 1, 32), _fields(q, 4, 32)],
    Type.Q6_K: _q6_k,
}
