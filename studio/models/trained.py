"""The one record of a trained model. The verdict, chat, export, pruning and resuming all start from it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal

from studio import files, paths
from studio.config import QuantizationConfig
from studio.config.data import Thinking
from studio.events import Monitor
from studio.models import fingerprint
from studio.models.source import Adapter, Source, has_tokenizer
from studio.models.trust import Trust
from studio.results.task import Task
from studio.runs.checkpoint import PROVENANCE
from studio.runs.folder import RunFolder

FORMAT_VERSION = 1
CONSTRAINTS = "compression.json"
UNVERIFIED = "The run has no fingerprint of its base model, so nothing shows that the base is still the same."
Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class Pin:
    """Names a model so that no other can be taken for it."""

    name: str  # a Hub name, or where the model was when it was pinned
    revision: str | None = None
    fingerprint: str | None = None  # None for the base of an adapter that Whetstone did not train


@dataclass(frozen=True)
class Constraints:
    """How the weights were masked and rounded in training."""

    quantization: QuantizationConfig = QuantizationConfig()  # noqa: RUF009 (frozen)
    zeros: Literal["base", "file", None] = None  # the zeros that were kept: the base's own, or stored masks
    baked: bool = True  # whether the stored weights are already masked and rounded
    whole_routers: bool = False  # Version 1 masked and rounded those that are linear layers.

    @classmethod
    def read(cls, folder: Path) -> "Constraints":
        path = folder / CONSTRAINTS
        return files.read_record(path, cls, FORMAT_VERSION) if path.is_file() else cls()

    def write(self, folder: Path) -> None:
        values = vars(self) | {"quantization": self.quantization.model_dump()}
        files.write_json(folder / CONSTRAINTS, {"format_version": FORMAT_VERSION, **values})

    @property
    def gguf_type(self) -> str | None:
        """The GGUF type that holds the weights exactly, if they were trained against one."""
        kind = self.quantization.kind
        return None if kind in ("none", "custom") else kind


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What the weights themselves cannot say. It is stored beside them."""

    base: Pin | None = None  # the whole model under the adapter
    parent: Pin | None = None  # the model as the run started
    bits: Literal[16, 8, 4] = 16  # of the base while the adapter was trained
    whole_experts: bool = False  # Version 1 applied `bits` to linear layers alone, and not to routed experts.
    precision: Precision | None = None  # of the arithmetic in training; None for a model from elsewhere
    system_prompt: str | None = None  # the one that the training examples share
    # How to ask it: "auto" is the template's default. None for a run that began before there was the setting.
    thinking: Thinking | None = None
    calls_tools: bool = False  # whether the training examples had tools
    task: Task | None = None  # None for a model from elsewhere, or from version 1
    step: int | None = None
    data_fingerprint: str | None = None

    @property
    def thinks(self) -> bool | None:
        return {"on": True, "off": False}.get(self.thinking or "auto")

    @property
    def is_greedy(self) -> bool:
        """Whether it is asked at temperature 0, as it was when it was scored."""
        return bool(self.task and self.task.has_one_right_answer)

    @staticmethod
    def read(folder: Path) -> "Provenance | None":
        path = folder / PROVENANCE
        if not path.is_file():
            return None
        stored = files.read_record(path, Provenance, FORMAT_VERSION)
        is_older = "whole_experts" not in files.read_json(path)
        return replace(stored, whole_experts=stored.bits < 16) if is_older else stored

    def write(self, folder: Path) -> None:
        files.write_record(folder / PROVENANCE, self.provenance(), FORMAT_VERSION)

    def merged_into(self, precision: Precision) -> "Provenance":
        """That of a whole model made from this one. In fp32, it may hold an update that 16 bits would lose."""
        is_fine = precision == "fp32" and bool(self.precision or self.base)
        return Provenance(
            parent=self.parent or self.base,  # the control for a check of whatever is made from it
            precision="fp32" if is_fine else None,
            system_prompt=self.system_prompt,
            thinking=self.thinking,
            calls_tools=self.calls_tools,
            task=self.task,
        )

    def provenance(self) -> "Provenance":
        """These fields alone, also of a `TrainedModel`."""
        return Provenance(**{field.name: getattr(self, field.name) for field in fields(Provenance)})


@dataclass(frozen=True, kw_only=True)
class TrainedModel(Provenance):
    """Any SOURCE, with its files found. Of a model from the Hub, little else is known."""

    name: str  # as the user gave it
    source: Source  # the whole model: its own weights, or those under its adapter
    adapter: Adapter | None = None
    constraints: Constraints = Constraints()
    run: RunFolder | None = None  # the run that it is a checkpoint or the result of, which keeps its examples
    trust: Trust = Trust.NO
    expanded: bool = (
        False  # At 16 bits, whether even a checkpoint of bitsandbytes' is held in floating point.
    )

    @property
    def folder(self) -> Path:
        return self.adapter.folder if self.adapter else self.source.folder

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder if has_tokenizer(self.folder) else self.source.folder

    @property
    def has_unverified_base(self) -> bool:
        """Version 1 kept fingerprints in checkpoints alone, and none of the base under a continued adapter."""
        pin = self.base or self.parent
        return bool(self.run and pin and not pin.fingerprint)

    def bare(self) -> "TrainedModel":
        """The model under the adapter, in the same bits and precision."""
        return TrainedModel(
            name=self.source.name,
            source=self.source,
            bits=self.bits,
            whole_experts=self.whole_experts,
            precision=self.precision,
            trust=self.trust,
        )

    def pin(self, monitor: Monitor) -> Pin:
        if self.adapter:
            name = str(self.folder) if paths.expand(self.name).exists() else self.name
            return Pin(name, None, fingerprint.of(self.source, self.adapter, monitor))
        return Pin(self.source.name, self.source.revision, fingerprint.of(self.source, None, monitor))


def with_bits(models: Sequence[TrainedModel], bits: Literal["auto", 16, 8, 4]) -> list[TrainedModel]:
    """Models to compare. With "auto", each is as it was trained; one from elsewhere has the fewest bits among them."""
    if bits != "auto":
        return [replace(model, bits=bits) for model in models]
    fewest = min(model.bits for model in models)
    return [model if model.precision else replace(model, bits=fewest) for model in models]
