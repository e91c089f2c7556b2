"""Where a model's files are."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from studio import files
from studio.errors import StudioError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def model_files(folder: Path) -> list[Path]:
    """The weight files that a model folder should hold, whether or not they are there."""
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        shards = files.read_json(index).get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise StudioError(
                f"{index} lists no weights.", "Copy or download the model again.", field="model"
            )
        return [folder / name for name in sorted(set(map(str, shards.values())))]
    return [folder / "model.safetensors"]


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    base: str  # the Hub name or path of the weights under any adapter
    model_dir: Path
    adapter_dir: Path | None = None
    gguf_file: Path | None = None
    weights_file: Path | None = None  # a .safetensors file under a name that transformers doesn't look for
    run_dir: Path | None = None

    @property
    def folder(self) -> Path:
        return self.adapter_dir or self.model_dir

    @property
    def tokenizer_dir(self) -> Path:
        return self.folder if has_tokenizer(self.folder) else self.model_dir

    def weight_files(self) -> list[Path]:
        """The base's weights, without the adapter."""
        single = self.gguf_file or self.weights_file
        return [single] if single else model_files(self.model_dir)

    def fingerprint(self) -> str:
        """Tells other weights from these, wherever they lie, by samples from all through the files."""
        digest = hashlib.sha256()
        for path in [
            *self.weight_files(),
            *(self.adapter_dir.glob("adapter_model.*") if self.adapter_dir else ()),
        ]:
            size = path.stat().st_size
            with path.open("rb") as file:
                for place in range(64):
                    file.seek(size * place // 64)
                    digest.update(file.read(4096))
        return digest.hexdigest()

    def config(self) -> dict[str, Any]:
        """The base's config.json. A GGUF file has none: the engine's `load_config` reads its header."""
        return {} if self.gguf_file else files.read_json(self.model_dir / "config.json")
