"""Makes `from_pretrained` pack each stack of experts as it arrives, so the 16-bit model is never whole in memory.
A weight that is loaded on the host still visits the device to be quantized, which is faster and rounds the same.

bitsandbytes reaches only linear layers, which are a twentieth of a mixture. Routers stay whole: they are tiny, and an
error in one sends a token to another expert.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

from studio.engine import compat
from studio.engine.model import experts
from studio.engine.model.packed import PackedStack, oriented, placeholder
from studio.models import targets


def with_experts(config: BitsAndBytesConfig) -> BitsAndBytesConfig:
    config.quant_method = _method(8 if config.load_in_8bit else 4)
    return config


def without_experts(config: BitsAndBytesConfig) -> BitsAndBytesConfig:
    config.quant_method = _method(8 if config.load_in_8bit else 4, "without")
    return config


def _method(bits: int, experts: str = "with") -> str:
    return f"bitsandbytes_{bits}bit_{experts}_experts"


class _Pack(ConversionOps):
    def __init__(self, quantizer: "_WithExperts", linear: ConversionOps) -> None:
        self._quantizer = quantizer
        self._linear = linear

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        converted: dict[str, Tensor] = {}
        for name, value in input_dict.items():
            weights = value[0] if isinstance(value, list) else value
            on_device = weights.to(self._quantizer.device)
            if name in self._quantizer.owners:
                converted[name] = self._quantizer.pack(name, on_device, weights.device)
            else:
                converted |= self._linear.convert({name: [on_device]}, **kwargs)
                compat.move_weight(converted[name], weights.device)
        return converted


class _WithExperts(HfQuantizer):
    bits: int
    packs_experts = True

    def preprocess_model(self, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        self.device = kwargs["device_map"][""]
        self.owners = {
            f"{name}.{stack}": module
            for name, module in experts.find(model).items()
            for stack in experts.stack_names(module)
            if self.packs_experts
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

    def pack(self, name: str, weights: Tensor, home: torch.device) -> nn.Parameter:
        self._packed[name] = PackedStack.of(oriented(self.owners[name], weights), self.bits).to(home)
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


@register_quantizer(_method(4, "without"))
class _FourBitsWithoutExperts(_FourBits):
    packs_experts = False


@register_quantizer(_method(8, "without"))
class _EightBitsWithoutExperts(_EightBits):
    packs_experts = False
