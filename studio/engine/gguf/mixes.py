"""Which type each tensor of a file gets. The choices are llama-quantize's, so that a name means one size."""

from collections.abc import Sequence

import gguf
from gguf import GGMLQuantizationType as Type

_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
_VOCABULARY = ("token_embd.weight", "output.weight")


def tensor_type(quant: str, name: str, shape: Sequence[int], *, layers: int, head: bool, exact: bool) -> Type:
    """`head` marks the matrix that makes the logits; `exact`, weights that were trained against `quant`."""
    if len(shape) < 2 or name == "position_embd.weight":
        return Type.F32
    kind = Type[quant.removesuffix("_M")]
    coarse_head = head and quant not in ("F16", "BF16", "Q8_0")
    if exact and name in _VOCABULARY:
        kind = Type.Q8_0
    elif coarse_head or (quant.endswith("_M") and _sensitive(name, layers)):
        kind = Type.Q6_K
    for candidate in (kind, _FALLBACKS.get(kind, kind)):
        block_size, _ = gguf.GGML_QUANT_SIZES[candidate]
        if shape[1] % block_size == 0:
            return candidate
    return Type.F16


def _sensitive(name: str, layers: int) -> bool:
    """Value and down projections, in the first and last eighth of the blocks and every third between."""
    if not name.endswith(("attn_v.weight", "attn_qkv.weight", "ffn_down.weight")):
        return False
    index = int(name.split(".")[1])
    eighth = layers // 8
    return index < eighth or index >= 7 * layers // 8 or (index - eighth) % 3 == 2
