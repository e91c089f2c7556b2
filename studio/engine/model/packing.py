"""Makes `from_pretrained` pack each stack of experts as it arrives, so the 16-bit model is never whole in memory.

bitsandbytes reaches only linear layers, which are a twentieth of a mixture. Routers stay whole: they are tiny, and an
error in one sends a token to another expert.
"""

import re
from typing import Any

from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

from studio.engine.model import experts
from studio.engine.model.packed import PackedStack, oriented, placeholder
from studio.models import targets


def with_experts(config: BitsAndBytesConfig) -> BitsAndBytesConfig:
    config.quant_method = _method(8 if config.load_in_8bit else 4)
    return config


def _method(bits: int) -> str:
    return f"bitsandbytes_{bits}bit_with_experts"


class _Pack(ConversionOps):
    def __init__(self, quantizer: "_WithExperts", linear: ConversionOps) -> None:
        self._quantizer = quantizer
        self._linear = linear

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        if not input_dict.keys() <= self._quantizer.owners.keys():
            return self._linear.convert(input_dict, **kwargs)
        return {
            name: self._quantizer.pack(name, value[0] if isinstance(value, list) else value)
            for name, value in input_dict.items()
        }


class _WithExperts(HfQuantizer):
    bits: int

    def preprocess_model(self, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        self.owners = {
            f"{name}.{stack}": module
            for name, module in experts.find(model).items()
            for stack in experts.stack_names(module)
        }
        self._packed: dict[str, PackedStack] = {}
        super().preprocess_model(model, *args, **kwargs)

    def get_modules_to_not_convert(self, model: PreTrainedModel, *args: Any, **kwargs: Any) -> list[str]:
        routers = [name for name, _ in model.named_modules() if self.owners and targets.is_router(name)]
        patterns = [f"{re.escape(name)}$" for name in routers]
        return super().get_modules_to_not_convert(model, *args, **kwargs) + patterns

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        """From this transformers also works out how much of the GPU to reserve."""
        return param_name in self.owners or super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> ConversionOps:
        return _Pack(self, super().get_quantize_ops())

    def pack(self, name: str, weights: Tensor) -> nn.Parameter:
        self._packed[name] = PackedStack.of(oriented(self.owners[name], weights), self.bits)
        return placeholder(weights)

    def postprocess_model(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        """Any sooner, and transformers would take the buffers for ones that it has to fill."""
        while self._packed:
            name, stack = self._packed.popitem()
            stack.keep_in(self.owners[name], name.rpartition(".")[2])
        return super().postprocess_model(model, **kwargs)


@register_quantizer(_method(4))
class _FourBits(_WithExperts, Bnb4BitHfQuantizer):
    bits = 4


@register_quantizer(_method(8))
class _EightBits(_WithExperts, Bnb8BitHfQuantizer):
    bits = 8
