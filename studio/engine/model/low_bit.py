"""4- and 8-bit base weights. bitsandbytes stores them; the arithmetic stays in floating point."""

from typing import Any

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BitsAndBytesConfig


def loading_config(bits: int, dtype: torch.dtype) -> BitsAndBytesConfig:
    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def dense_weight(layer: Any, out: Tensor) -> Tensor:
    """Writes the layer's weight into `out`."""
    weight = layer.weight
    if not isinstance(layer, bnb.nn.Linear4bit):
        return torch.mul(weight.data, weight.SCB[:, None] / 127, out=out)
    if out.is_cuda and out.dtype == weight.quant_state.dtype:
        return bnb.functional.dequantize_4bit(weight.data, weight.quant_state, out=out)
    return out.copy_(bnb.functional.dequantize_4bit(weight.data, weight.quant_state))


class _DenseProduct(torch.autograd.Function):
    """Expands the weight for each pass, rather than keeping the expanded one until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any) -> Tensor:
        ctx.layer = layer
        return F.linear(
            x,
            dense_weight(layer, x.new_empty(layer.weight.shape)),
            None if layer.bias is None else layer.bias.to(x.dtype),
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ dense_weight(ctx.layer, grad.new_empty(ctx.layer.weight.shape)), None


class Linear8bit(bnb.nn.Linear8bitLt):
    """bitsandbytes' own forward pass also rounds the activations, by outliers found across the batch. That
    waits for the GPU, and makes the result depend on how a step is split."""

    def forward(self, x: Tensor) -> Tensor:
        return _DenseProduct.apply(x, self)


def prepare(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear8bitLt):
            layer.__class__ = Linear8bit
        elif isinstance(layer, bnb.nn.Linear4bit):
            # Or a validation pass repacks the weight into a form that has no backward pass.
            layer.support_avx512bf16_for_cpu = False
            layer.weight.module = None  # a cycle, which would keep the weights until the next collection
