"""What a config.json alone says of how a model can be run, so that it is known before the weights download."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from studio.models.families import ConfigJson

# The quantized forms that can be read: bitsandbytes in 4 or 8 bits, FP8 with block scales, and MXFP4.
QuantMethod = Literal["bitsandbytes", "fp8", "mxfp4"]

_LABELS = {"awq": "AWQ", "gptq": "GPTQ", "mlx": "MLX", "exl2": "EXL2", "exl3": "EXL3", "hqq": "HQQ"}
_NO_FP16 = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "qwen3_5")  # how their model types begin
_LARGE_TABLE = 2**29  # numbers: 1 GiB in 16 bits


@dataclass(frozen=True)
class Obstacle:
    cause: str
    remedy: str


def obstacle(config: ConfigJson) -> Obstacle | None:
    """Why the model with this config.json cannot be used, and what to choose instead. None if it can."""
    method = quant_method(config)
    if method and method not in get_args(QuantMethod):
        return Obstacle(
            f"This copy of the model is quantized with {_LABELS.get(method, method)}, which Whetstone cannot read.",
            "Choose the original that its model card names, which Whetstone can load in 4 bits if memory is short, "
            "or a copy whose name ends in -bnb-4bit.",
        )
    if config.get("model_type") == "gemma3n":
        return Obstacle(
            "Gemma 3n cannot be loaded: its vision tower needs timm, a library that Whetstone does not include.",
            "Choose its successor, Gemma 4 E2B or E4B.",
        )
    return None


def quant_method(config: ConfigJson) -> str | None:
    """How the weights are stored, by transformers' name for it. None for plain floating point."""
    settings = quantization(config)
    if settings.get("quant_method"):
        return f"{settings['quant_method']!s:.40}".lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # Early checkpoints name no method.
        return "bitsandbytes"
    if "group_size" in settings:
        return "mlx"
    return "an unnamed method" if settings else None


def quantization(config: ConfigJson) -> ConfigJson:
    """The section that says how the weights are quantized. MLX has a key of its own for it, which comes first:
    a conversion can keep the original's section too."""
    for section in (config, config.get("text_config")):
        for key in ("quantization", "quantization_config"):
            settings = section.get(key) if isinstance(section, Mapping) else None
            if settings and isinstance(settings, Mapping):
                return settings
    return {}


def stored_bits(config: ConfigJson) -> Literal[16, 8, 4]:
    """Of the quantized weights in the files."""
    method = quant_method(config)
    if not method:
        return 16
    return 4 if method == "mxfp4" or quantization(config).get("load_in_4bit") else 8


def default_bits(config: ConfigJson) -> Literal[16, 8, 4]:
    """Of the linear layers in memory when `base_bits` is 16. Those of bitsandbytes compute as they are stored, so
    expanding them would only take more room."""
    return stored_bits(config) if quant_method(config) == "bitsandbytes" else 16


def is_bitsandbytes(config: ConfigJson, bits: int) -> bool:
    return quant_method(config) == "bitsandbytes" and stored_bits(config) == bits


def overflows_fp16(config: ConfigJson) -> bool:
    """Whether the family's activations or gradients are known to pass fp16's largest number, 65,504."""
    return str(config.get("model_type")).startswith(_NO_FP16)


def table_stays_on_host(numbers: int, *, is_head: bool, trained: bool) -> bool:
    """Whether a lookup table of this many numbers stays in host memory while the model runs on a GPU.

    A token reads one row of a table, so only those rows need to be sent. The head multiplies by all of its rows.
    """
    return numbers >= _LARGE_TABLE and not is_head and not trained
