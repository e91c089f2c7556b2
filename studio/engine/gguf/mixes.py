"""Which type each tensor of a file gets. The choices are llama-quantize's, so that a name means one size."""

import re
from collections.abc import Sequence

import gguf
from gguf import GGMLQuantizationType as Type

_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
_HEAD = "output.weight"
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_VALUES = ("attn_v.weight", "attn_qkv.weight")
_FULL_PRECISION = re.compile(r"position_embd|ffn_gate_inp|ssm_conv1d|shortconv\.conv")
_NEVER_QUANTIZED = "per_layer_model_proj.weight"
_MIXTRAL_EXPERTS = 8  # With just this many, attention is so small a part of the model that it gets more bits.


def is_projection(name: str, shape: Sequence[int]) -> bool:
    """Whether the tensor is stored in the file's type. Routers, convolutions and vectors stay in fp32."""
    return len(shape) > 1 and name.endswith(".weight") and not _FULL_PRECISION.search(name)


class Mix:
    """For a file with tensors of these `names`, which have the blocks in order."""

    def __init__(self, names: Sequence[str], depth: int, experts: int) -> None:
        self._heads = (_HEAD,) if _HEAD in names else _EMBEDDINGS
        self._experts = experts
        values = [name for name in names if name.endswith(_VALUES)]
        downs = [name for name in names if "ffn_down" in name]
        self._sensitive = {name for index, name in enumerate(values) if _is_sensitive(index, len(values))}
        self._sensitive |= {name for name in downs if _is_sensitive(int(name.split(".")[1]), depth)}

    def type_of(self, quant: str, name: str, shape: Sequence[int], *, exact: bool) -> Type:
        """`exact` marks weights that were trained against `quant`."""
        if not is_projection(name, shape):
            return Type.F32
        kind = self._wanted(quant, name, exact)
        for candidate in (kind, _FALLBACKS.get(kind, kind)):
            block_size, _ = gguf.GGML_QUANT_SIZES[candidate]
            if shape[-1] % block_size == 0:
                return candidate
        return Type.F16

    def _wanted(self, quant: str, name: str, exact: bool) -> Type:
        kind = Type[quant.removesuffix("_M")]
        if kind in (Type.F16, Type.BF16):
            return kind
        if name == _NEVER_QUANTIZED:
            return Type.F16
        if exact:
            return Type.Q8_0 if name in (_HEAD, *_EMBEDDINGS) else kind
        if name in self._heads:
            return kind if kind == Type.Q8_0 else Type.Q6_K
        if self._experts == _MIXTRAL_EXPERTS and name.endswith((*_VALUES, "attn_k.weight")):
            return Type.Q8_0
        if self._experts == _MIXTRAL_EXPERTS and name.endswith("attn_output.weight") and kind == Type.Q4_K:
            return Type.Q5_K
        return Type.Q6_K if quant.endswith("_M") and name in self._sensitive else kind


def _is_sensitive(index: int, count: int) -> bool:
    """The first and last eighth of the value or down projections, and every third between."""
    eighth = count // 8
    return index < eighth or index >= 7 * count // 8 or (index - eighth) % 3 == 2
