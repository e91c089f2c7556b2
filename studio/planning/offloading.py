"""What may leave a GPU for RAM, and how long rows are cut. The planner and the engine both read the rules here."""

import math

BLOCKS_AT_ONCE = 2  # Of the streamed blocks, the GPU holds the one that runs and the one that is arriving.
TILE_TOKENS = 8192  # A longer row passes through the feed-forward layers in tiles.

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def streamed_blocks(count: int, depth: int) -> list[int]:
    """Which `count` of the blocks stream. They are spread out, so that each arrives while resident ones compute,
    and a larger count only adds to them."""
    return sorted(sorted(range(depth), key=lambda block: block * _GOLDEN_RATIO % 1)[:count])


def tile_tokens(tokens: int) -> int:
    """The size of a row's tiles, which are even."""
    return math.ceil(tokens / math.ceil(tokens / TILE_TOKENS))
