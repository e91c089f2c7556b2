"""Where the files of a whole model, and those of an adapter, are."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from studio import files
from studio.errors import Damaged, StudioError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")  # only older files have them
NO_PICKLES = (
    "Whetstone loads only safetensors and GGUF, since .bin and .pt files can run code. Convert it first."
)
_AGAIN = "Copy or download the model again."
_KINDS = "Give a Hub name such as HuggingFaceTB/SmolLM2-135M-Instruct, a model folder, a run or a .gguf file."


def refusal(cause: str, remedy: str = _KINDS) -> StudioError:
    return StudioError(cause, remedy, field="model")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def model_files(folder: Path) -> list[Path]:
    """The weight files that a model folder should hold, whether or not they are there."""
    index = folder / "model.safetensors.index.json"
    if not index.is_file() or (folder / "model.safetensors").is_file():  # transformers' own order
        return [folder / "model.safetensors"]
    shards = files.read_json(index).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise refusal(f"{index} lists no weights.", _AGAIN)
    names = sorted(set(map(str, shards.values())))
    for name in names:
        if not name.endswith(".safetensors"):
            raise refusal(f"{index} names {name:.100}, which is not a safetensors file.", NO_PICKLES)
    return [folder / name for name in names]


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(path, "np") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError:
        raise Damaged(path, _AGAIN) from None


@dataclass(frozen=True)
class Source:
    """A whole model's files."""

    name: str  # its Hub name, or its absolute path
    folder: Path
    revision: str | None = None  # the commit, for a model from the Hub
    gguf_file: Path | None = None
    weights_file: Path | None = None  # a .safetensors file under a name that transformers doesn't look for

    @classmethod
    def at(cls, path: Path, *, weights: bool = True) -> "Source":
        """The model in a folder or a file. With `weights` false, they may still be missing."""
        files.require_whole(path.parent if path.is_file() else path)
        if path.is_dir() and not (path / "config.json").is_file():
            found = list(path.glob("*.gguf"))
            path = found[0] if len(found) == 1 else path
        if path.is_file() and path.suffix.lower() == ".gguf":
            return cls(str(path), path.parent, gguf_file=path)
        if path.is_file() and path.suffix != ".safetensors" and path.name != "config.json":
            raise refusal(f"{path} is not a model.")
        folder = path.parent if path.is_file() else path
        if not (folder / "config.json").is_file():
            remedy = "Put the model's config.json and tokenizer beside it." if path.is_file() else _KINDS
            raise refusal(f"There is no config.json in {folder}.", remedy)
        expected = model_files(folder)
        if path.suffix == ".safetensors" and path.is_file() and path not in expected:
            return cls(str(path), folder, weights_file=path)
        missing = [file.name for file in expected if not file.is_file()]
        if weights and missing:
            remedy = NO_PICKLES if any(folder.glob("*.bin")) else _AGAIN
            raise refusal(f"The model in {folder} lacks {missing[0]}.", remedy)
        return cls(str(folder), folder)

    def weight_files(self) -> list[Path]:
        single = self.gguf_file or self.weights_file
        return [single] if single else model_files(self.folder)

    def same_files(self, other: "Source") -> bool:
        ours, theirs = ([file.resolve() for file in one.weight_files()] for one in (self, other))
        return ours == theirs

    def config(self) -> dict[str, Any]:
        """Its config.json. A GGUF file has none: the engine's `load_config` reads its header."""
        return {} if self.gguf_file else files.read_json(self.folder / "config.json")


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter's files. `config` is its adapter_config.json."""

    folder: Path
    config: Mapping[str, Any]

    @classmethod
    def at(cls, folder: Path) -> "Adapter | None":
        files.require_whole(folder)
        if not (folder / ADAPTER_CONFIG).is_file():
            return None
        config = files.read_json(folder / ADAPTER_CONFIG)
        if "lora_parameters" in config:
            raise refusal(f"{folder} holds an MLX adapter.", "Fuse it first, with `mlx_lm.fuse`.")
        if config.get("megatron_config"):  # PEFT would import whichever module the config names.
            raise refusal(f"{folder} holds a Megatron adapter.", "Merge it into its base first.")
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise refusal(f"The adapter in {folder} has no {ADAPTER_WEIGHTS}.", NO_PICKLES)
        return cls(folder, config)

    @property
    def weights_file(self) -> Path:
        return self.folder / ADAPTER_WEIGHTS

    @property
    def base_name(self) -> str:
        return str(self.config.get("base_model_name_or_path") or "")

    @property
    def method(self) -> str:
        """ "lora", "dora", or another of PEFT's types in lower case."""
        return "dora" if self.config.get("use_dora") else str(self.config.get("peft_type", "")).lower()

    def tuning(self) -> dict[str, Any]:
        """The settings that it keeps when it is trained further; none unless it is a LoRA or a DoRA."""
        if (
            self.method not in ("lora", "dora")
            or not {"r", "lora_alpha", "target_modules"} <= self.config.keys()
        ):
            return {}
        layers = self.config["target_modules"] or []
        stacks = self.config.get("target_parameters") or []  # of experts
        return {
            "tuning.kind": self.method,
            "tuning.rank": self.config["r"],
            "tuning.alpha": self.config["lora_alpha"],
            "tuning.targets": sorted([*(layers if isinstance(layers, list) else [layers]), *stacks]),
        }

    def trained_tokens(self) -> list[int]:
        """The tokens whose embeddings it holds."""
        indices = self.config.get("trainable_token_indices") or []
        groups = indices.values() if isinstance(indices, dict) else [indices]
        return sorted({token for group in groups for token in group})
