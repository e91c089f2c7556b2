"""What every export format does."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from studio.engine.export.context import ExportContext
from studio.engine.export.text import ExportText
from studio.engine.model import loader
from studio.models.source import Source
from studio.models.trained import TrainedModel

Reloaded = tuple[PreTrainedModel, PreTrainedTokenizerBase]


class Format(ABC):
    """A `kind` is one model that the format can write: a GGUF type, a precision, or the format's own name."""

    needs_text = False  # even when there is no check

    def __init__(self, context: ExportContext) -> None:
        self.context = context
        self.model = context.model
        self.monitor = context.monitor

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The bytes of each kind on offer. Loads no weights; raises StudioError if the format doesn't apply."""

    def chosen(self) -> list[str]:
        return list(self.sizes())

    @abstractmethod
    def write(self, folder: Path, text: ExportText | None) -> dict[str, Path]:
        """The file or folder of each chosen kind."""

    @abstractmethod
    def reload(self, path: Path) -> Reloaded:
        """The model and the tokenizer, from what was written."""

    def cannot_reload(self) -> str | None:
        """Why the files cannot be checked on this machine."""
        return None

    def is_rounded(self, kind: str) -> bool:
        """Whether the kind is meant to differ a little from the trained model."""
        return False

    def advice(self, kind: str) -> str:
        """How to get closer to the trained model than this kind is."""
        return ""


class MergingFormat(Format):
    """One that holds the whole model, with any adapter merged in."""

    @property
    def changes_base(self) -> bool:
        """Whether a QLoRA adapter goes into the original base, rather than the one that it was trained on."""
        return self.context.config.base_bits == 16 and self.model.bits != 16

    def weights(self) -> PreTrainedModel:
        return self.context.weights(replace(self.model, bits=16) if self.changes_base else self.model)

    def reload(self, path: Path) -> Reloaded:
        written = TrainedModel(name="the export", source=Source.at(path), trust=self.model.trust)
        return self.context.load(written), loader.load_tokenizer(written)

    def is_rounded(self, kind: str) -> bool:
        return self.changes_base

    def advice(self, kind: str) -> str:
        return (
            "Merging into the base as it was trained on (base bits: auto) comes closer." * self.changes_base
        )
