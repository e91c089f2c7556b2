"""The sizes of the Triton kernels' launches."""

import functools

import torch

_ELEMENTS_PER_WARP = 512
MOST_WARPS = 16


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@functools.cache
def by_token(shape: torch.Size) -> dict[str, int]:
    """The options of a kernel in which each program takes one token, whose shape is [heads, width] or [width]."""
    heads = shape[0] if len(shape) == 2 else 1
    width = shape[-1]
    head_block = power_of_two(heads)
    block = power_of_two(width)
    warps = min(max(head_block * block // _ELEMENTS_PER_WARP, 1), MOST_WARPS)
    return {"heads": heads, "width": width, "head_block": head_block, "block": block, "num_warps": warps}
