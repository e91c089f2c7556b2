"""What every export format does."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from studio.engine.export.examples import Examples
from studio.engine.export.subject import Subject
from studio.engine.text.tokenizer import load_tokenizer
from studio.models import Source


class Format(ABC):
    """A `kind` is one model that the format can write: a GGUF type, a precision, or the format's own name."""

    wants_examples = False  # even when there is no check

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The bytes of each kind on offer. Loads no weights; raises StudioError if the format doesn't apply."""

    def chosen(self) -> list[str]:
        return list(self.sizes())

    @abstractmethod
    def write(self, folder: Path, examples: Examples | None) -> dict[str, Path]:
        """The file or folder of each chosen kind."""

    def reload(self, path: Path) -> tuple[Any, Any]:
        """The model and the tokenizer, from what was written."""
        source = Source("the export", str(path), path)
        return self.subject.load(source), load_tokenizer(source, **self.subject.trust)

    def cannot_reload(self) -> str | None:
        """Why the files cannot be checked on this machine."""
        return None

    def is_rounded(self, kind: str) -> bool:
        return False
