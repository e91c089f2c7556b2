"""Reads a source one tensor at a time, with its adapter's full change added, and writes tensors in shards."""

import copy
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from studio import files
from studio.engine.model.constraints import constrained
from studio.engine.model.loader import explained, load_config, load_model
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import Source

SHARD_BYTES = 2**29
_FLOATS = {"F64": torch.float32, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")  # only older files have them
_LORA = re.compile(r"base_model\.model\.(.+)\.(lora_A|lora_B|lora_magnitude_vector)(?:\.weight)?")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # Other starts also alter the base.


def _key(name: str) -> str:
    """GPT-2's own files leave out the prefix that transformers writes."""
    return name.removeprefix("transformer.")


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

    def __init__(self, source: Source, scratch: Path, monitor: Monitor, *, trust_remote_code: bool) -> None:
        self.source = source
        self.config = load_config(source, trust_remote_code=trust_remote_code)
        if getattr(self.config, "quantization_config", None):
            raise StudioError(
                f"{source.name} is stored quantized.", "Merge its 16-bit original.", field="sources"
            )
        self._adapter: dict[str, Any] = {}
        self._parts: dict[str, dict[str, str]] = {}  # weight -> {"lora_A": its name in the adapter, ...}
        self._modules: dict[str, str] = {}
        if not source.gguf_file:
            self._use(source.weight_files())
        if (
            source.gguf_file
            or constrained(source.folder)
            or (source.adapter_dir and not self._use_adapter(trust_remote_code))
        ):
            monitor.log(f"{source.name} cannot be read in parts, so it is loaded whole and copied first.")
            model = load_model(
                source, torch.device("cpu"), torch.float32, monitor, trust_remote_code=trust_remote_code
            )
            files.require_space(scratch, 4 * model.num_parameters(), f"A copy of {source.name}")
            model.save_pretrained(scratch)
            self.config, self._parts = model.config, {}
            self._use(scratch.glob("model*.safetensors"))

    def _use(self, paths: Iterable[Path]) -> None:
        index = {name: entry for name, entry in _index(paths).items() if not _BUFFER.search(name)}
        if getattr(self.config, "tie_word_embeddings", False):
            index.pop("lm_head.weight", None)
        self.names = {_key(name): name for name in index}
        self.shapes = {_key(name): shape for name, (_, shape, _) in index.items()}
        self._files = {_key(name): path for name, (path, _, _) in index.items()}
        self.dtypes = {_FLOATS.get(kind, torch.float32) for _, _, kind in index.values()}

    def _use_adapter(self, trust_remote_code: bool) -> bool:
        """Whether it is a LoRA or DoRA on linear layers, which can be added a tensor at a time."""
        self._adapter = files.read_json(self.source.folder / "adapter_config.json")
        self.dtypes.add(torch.float32)
        # Not from the adapter's fan_in_fan_out, which is false when it was trained on a quantized GPT-2.
        with explained(self.source), torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(
                copy.deepcopy(self.config), trust_remote_code=trust_remote_code
            )
        self._transposed = {
            f"{_key(name)}.weight" for name, one in empty.named_modules() if isinstance(one, Conv1D)
        }
        for name, (_, shape, _) in _index([self.source.folder / "adapter_model.safetensors"]).items():
            match = _LORA.fullmatch(name)
            if not match or (key := f"{_key(match[1])}.weight") not in self.shapes:
                return False
            outputs, inputs = self.shapes[key][:: -1 if key in self._transposed else 1]
            if shape[-1] != inputs if match[2] == "lora_A" else shape[0] != outputs:
                raise StudioError(
                    f"The adapter {self.source.name} does not fit its base: {name} has the shape {shape}, "
                    f"and {self.names[key]} has {self.shapes[key]}.",
                    "Check base_model_name_or_path in its adapter_config.json.",
                    field="sources",
                )
            self._parts.setdefault(key, {})[match[2]] = name
            self._modules[key] = match[1]
        whole = all({"lora_A", "lora_B"} <= parts.keys() for parts in self._parts.values())
        return whole and self._adapter.get("init_lora_weights", True) in _PLAIN_STARTS

    def tensor(self, key: str) -> Tensor:
        """In fp32."""
        weight = _read(self._files[key], self.names[key])
        if key not in self._parts:
            return weight
        path = self.source.folder / "adapter_model.safetensors"
        parts = {part: _read(path, name) for part, name in self._parts[key].items()}
        alphas, rank = self._adapter.get("alpha_pattern") or {}, len(parts["lora_A"])
        alpha = alphas.get(get_pattern_key(alphas, self._modules[key]), self._adapter["lora_alpha"])
        scaling = alpha / (math.sqrt(rank) if self._adapter.get("use_rslora") else rank)
        rows = weight.T if key in self._transposed else weight
        rows += parts["lora_B"] @ parts["lora_A"] * scaling
        if "lora_magnitude_vector" in parts:
            rows *= (parts["lora_magnitude_vector"] / rows.norm(dim=1))[:, None]
        return weight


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
