"""Reads a source one tensor at a time, with its adapter's full change added, and writes tensors in shards."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from studio import files
from studio.engine import compat, hardware
from studio.engine.model import loader, published
from studio.engine.model.layers import require_finite
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.families import common_name
from studio.models.source import BUFFER, Adapter
from studio.models.trained import TrainedModel

SHARD_BYTES = 2**29
_FLOATS = {"F64": torch.float32, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LORA = re.compile(r"base_model\.model\.(.+)\.(lora_A|lora_B|lora_magnitude_vector)(?:\.weight)?")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # Other starts also alter the base.


def _index(paths: Iterable[Path]) -> dict[str, tuple[Path, tuple[int, ...], str]]:
    """Each tensor's file, shape and type."""
    found = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    part = file.get_slice(name)
                    found[name] = path, tuple(part.get_shape()), part.get_dtype()
        except SafetensorError:
            raise StudioError(f"{path} is damaged.", "Copy or download it again.", field="sources") from None
    return found


def _read(path: Path, name: str) -> Tensor:
    """The file is opened each time, so that pages already read don't stay mapped."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).to(torch.float32, copy=True)


class Weights:
    """A source's tensors, by names that are the same for all copies of a model."""

    def __init__(self, model: TrainedModel, scratch: Path, monitor: Monitor) -> None:
        self.model = model
        self.config = loader.load_config(model)
        if getattr(self.config, "quantization_config", None):
            raise StudioError(
                f"{model.name} is stored quantized.", "Merge its 16-bit original.", field="sources"
            )
        self._parts: dict[str, dict[str, str]] = {}  # weight -> {"lora_A": its name in the adapter, ...}
        self._modules: dict[str, str] = {}
        in_parts = not model.source.gguf_file and model.constraints.baked
        if in_parts:
            self._use(model.source.weight_files())
            in_parts = not model.adapter or self._use_adapter(model.adapter)
        if not in_parts:
            monitor.log(f"{model.name} cannot be read in parts, so it is loaded whole and copied first.")
            # Like any adapter here, one from QLoRA takes part as its change to the original base.
            whole = loader.load_merged(replace(model, bits=16), hardware.CPU, monitor)
            files.require_space(scratch, 4 * whole.num_parameters(), f"A copy of {model.name}")
            whole.save_pretrained(scratch)
            published.add_unread(scratch, whole, model, monitor)
            self.config = whole.config
            self._parts = {}
            self._use(scratch.glob("model*.safetensors"))

    def _use(self, paths: Iterable[Path]) -> None:
        index = {name: entry for name, entry in _index(paths).items() if not BUFFER.search(name)}
        if getattr(self.config, "tie_word_embeddings", False):
            index.pop("lm_head.weight", None)
        self.names = {common_name(name): name for name in index}
        self.shapes = {common_name(name): shape for name, (_, shape, _) in index.items()}
        self._files = {common_name(name): path for name, (path, _, _) in index.items()}
        self.dtypes = {_FLOATS.get(kind, torch.float32) for _, _, kind in index.values()}

    def _use_adapter(self, adapter: Adapter) -> bool:
        """Whether it is a LoRA or DoRA on linear layers, which can be added a tensor at a time."""
        self.dtypes.add(torch.float32)
        # Not from the adapter's fan_in_fan_out, which is false when it was trained on a quantized GPT-2.
        empty = loader.load_skeleton(self.model)
        self._transposed = {
            f"{common_name(name)}.weight" for name, one in empty.named_modules() if isinstance(one, Conv1D)
        }
        for name, (_, shape, _) in _index([adapter.weights_file]).items():
            match = _LORA.fullmatch(name)
            key = f"{common_name(match[1])}.weight" if match else ""
            if not match or key not in self.shapes:
                return False
            outputs, inputs = self.shapes[key][:: -1 if key in self._transposed else 1]
            fits = shape[-1] == inputs if match[2] == "lora_A" else shape[0] == outputs
            if not fits:
                raise StudioError(
                    f"The adapter {self.model.name} does not fit its base: {name} has the shape {shape}, "
                    f"and {self.names[key]} has {self.shapes[key]}.",
                    "Check base_model_name_or_path in its adapter_config.json.",
                    field="sources",
                )
            self._parts.setdefault(key, {})[match[2]] = name
            self._modules[key] = match[1]
        whole = all({"lora_A", "lora_B"} <= parts.keys() for parts in self._parts.values())
        return whole and adapter.config.get("init_lora_weights", True) in _PLAIN_STARTS

    def is_unread(self, key: str) -> bool:
        """Whether transformers has no layer for it. It leaves such tensors out of the models that it saves."""
        return any(re.search(pattern, self.names[key]) for pattern in self._ignored)

    @cached_property
    def _ignored(self) -> list[str]:
        return compat.ignored_tensors(loader.load_skeleton(self.model))

    def tensor(self, key: str) -> Tensor:
        """In fp32."""
        weight = _read(self._files[key], self.names[key])
        if self.model.adapter and key in self._parts:
            self._add_adapter(self.model.adapter, key, weight.T if key in self._transposed else weight)
        require_finite(weight, self.names[key], self.model.name, "sources")
        return weight

    def _add_adapter(self, adapter: Adapter, key: str, weight: Tensor) -> None:
        """W + s·B·A in place, for W [outputs, inputs]. DoRA then gives each row its stored length."""
        parts = {part: _read(adapter.weights_file, name) for part, name in self._parts[key].items()}
        rank = len(parts["lora_A"])
        alphas = adapter.config.get("alpha_pattern") or {}
        alpha = compat.pattern_value(alphas, self._modules[key], adapter.config["lora_alpha"])
        scaling = alpha / (math.sqrt(rank) if adapter.config.get("use_rslora") else rank)
        weight += parts["lora_B"] @ parts["lora_A"] * scaling
        if "lora_magnitude_vector" in parts:
            weight *= (parts["lora_magnitude_vector"] / weight.norm(dim=1))[:, None]


def write_shards(folder: Path, sizes: dict[str, int], make: Callable[[str], Tensor]) -> None:
    """Writes `make(name)` for each name, holding one shard in memory. `sizes` are in bytes."""
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = (
            "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        )
        save_file({name: make(name).contiguous() for name in names}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        files.write_json(folder / "model.safetensors.index.json", index)
