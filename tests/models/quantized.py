"""Tiny checkpoints in the quantized forms that are published, each beside its values as transformers expands them."""

import shutil

import torch
from safetensors.torch import save_file
from transformers import BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import tiny, today
from tests.models import whole

_FP8_LARGEST = 448
_FP8_BLOCK = (32, 48)  # so that the last block of a row is short


def bitsandbytes(folder, family, bits=4, kind="nf4"):
    """One block is left in 16 bits, as in the checkpoints that are called dynamic."""
    plain = today.save(folder / "original", family)
    settings = BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        llm_int8_skip_modules=["lm_head", "model.visual", r".*layers\.1\.mlp"],
    )
    model = whole.published(
        family, plain, dtype=torch.bfloat16, quantization_config=settings, device_map={"": "cpu"}
    )
    model.save_pretrained(folder / "base")
    model.dequantize(torch.bfloat16).save_pretrained(folder / "expanded")
    for name in ("base", "expanded"):
        tiny.tokenizer().save_pretrained(folder / name)
    return folder / "base", folder / "expanded"


def fp8(folder, family):
    expanded = today.save(folder / "expanded", family)
    values = whole.tensors(expanded)
    stored = dict(values)
    for name in [name for name in values if name.endswith("_proj.weight")]:
        weight = values[name].float()
        codes = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
        height, width = _FP8_BLOCK
        scales = torch.empty(-(-len(weight) // height), -(-weight.shape[1] // width))
        for row, column in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
            block = slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
            scales[row, column] = weight[block].abs().max() / _FP8_LARGEST
            codes[block] = (weight[block] / scales[row, column]).to(codes.dtype)
            weight[block] = codes[block].float() * scales[row, column]
        values[name] = weight
        stored |= {name: codes, f"{name}_scale_inv": scales}
    return _both(folder, stored, values, {"quant_method": "fp8", "weight_block_size": _FP8_BLOCK})


def mxfp4(folder, family):
    expanded = today.save(folder / "expanded", family)
    values = whole.tensors(expanded)
    stored = dict(values)
    for name in [name for name in values if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        values[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return _both(folder, stored, values, {"quant_method": "mxfp4"})


def _both(folder, stored, values, settings):
    save_file(values, folder / "expanded/model.safetensors", {"format": "pt"})
    base = shutil.copytree(folder / "expanded", folder / "base")
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    whole.change_config(base, quantization_config=settings)
    return base, folder / "expanded"
