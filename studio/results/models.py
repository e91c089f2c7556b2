"""Models to start from, with what can be known of each before its weights are downloaded."""

from dataclasses import dataclass
from typing import Literal

Origin = Literal["suggested", "new", "downloaded", "hub", "folder"]
Fit = Literal["fits", "fits_in_4_bits", "too_large", "other_tokens"]

_VERY_SLOW = 50  # tokens a second: a million tokens would take over five hours
_FIT_LABELS: dict[Fit, str] = {
    "fits": "Fits",
    "fits_in_4_bits": "Fits in 4 bits",
    "too_large": "Too large",
    "other_tokens": "Other tokens",  # than its teacher's
}


@dataclass(frozen=True)
class FoundModel:
    """None is what is not known."""

    name: str
    origin: Origin
    note: str = ""
    parameters: int | None = None
    weight_bytes: int | None = None
    downloaded: bool = False
    gated: bool = False  # Its owner asks for a licence to be accepted.
    fit: Fit | None = None
    rough: bool = False  # The fit is that of a plain transformer of its size.
    memory_bytes: int | None = None  # the least that training needs; in 4 bits, unless it fits without
    tokens_per_second: float | None = None  # in training, by the plan's estimate, where it fits
    reaches_ollama: bool | None = None
    gguf_obstacle: str | None = None
    obstacle: str | None = None  # why it cannot be used, and what to choose instead

    @property
    def is_very_slow(self) -> bool:
        return self.tokens_per_second is not None and self.tokens_per_second < _VERY_SLOW

    @property
    def verdict(self) -> str:
        """On training it, in a few words."""
        if self.obstacle:
            return "Cannot be used"
        label = _FIT_LABELS[self.fit] if self.fit else ""
        label += ", very slow" if self.is_very_slow else ""
        return label.replace("Fits", "Should fit") if self.rough else label


@dataclass(frozen=True)
class FoundModels:
    models: tuple[FoundModel, ...]
    device: str  # the one that they were judged for
    free_bytes: int
    recommended: str | None = None  # of the suggestions
    notice: str = ""  # why the Hub's models are missing


def format_parameters(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{max(1, round(count / 1e6))}M"
