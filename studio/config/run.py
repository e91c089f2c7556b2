"""A run's settings, and the TOML file that holds them."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import AfterValidator, model_validator

from studio import files
from studio.config.base import Section, setting
from studio.config.compress import PruningConfig, QuantizationConfig
from studio.config.data import HUB_DATASET, DataConfig
from studio.config.evaluation import EvaluationConfig
from studio.config.training import ObjectiveConfig, TrainingConfig, TuningConfig
from studio.errors import StudioError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20
NEW_MODEL = "new:"  # model = "new:tiny" starts from random weights

# (objective, full tuning) -> the rate that "auto" stands for
_LEARNING_RATES = {("dpo", False): 2e-5, ("dpo", True): 1e-6, ("orpo", False): 5e-5, ("orpo", True): 8e-6}


def device_name(value: str) -> str:
    """The usual spelling, which "GPU:0" and "cuda" are given too."""
    value = value.lower().replace(" ", "").replace("gpu", "cuda")
    if not re.fullmatch(r"auto|cpu|mps|cuda|cuda:\d\d?(,cuda:\d\d?)*", value):
        raise ValueError("Use auto, cpu, mps, cuda:0, or several GPUs as cuda:0,cuda:1.")
    return "cuda:0" if value == "cuda" else ",".join(dict.fromkeys(value.split(",")))


class RunConfig(Section):
    model: str = setting(..., "Model", "A Hub name, a folder, a file or an earlier run.", min_length=1)
    data: DataConfig
    tokenizer: str | None = setting(
        None, "Tokenizer", "A tokenizer.json to use instead of the model's own.", advanced=True
    )
    output_dir: str | None = setting(
        None, "Run folder", "Empty: a new one in your runs folder.", advanced=True
    )
    device: Annotated[str, AfterValidator(device_name)] = setting(
        "auto", "Device", "auto, cpu, mps, cuda:0, or several GPUs as cuda:0,cuda:1."
    )
    trust_remote_code: bool = setting(
        False,
        "Run the model's own code",
        "Some models bring Python code. Allow it only if you trust them.",
        advanced=True,
    )
    objective: ObjectiveConfig = ObjectiveConfig()
    tuning: TuningConfig = TuningConfig()
    training: TrainingConfig = TrainingConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    quantization: QuantizationConfig = QuantizationConfig()
    pruning: PruningConfig = PruningConfig()

    @model_validator(mode="before")
    @classmethod
    def _new_models_train_fully(cls, values: Any) -> Any:
        """An adapter on random weights learns next to nothing, so the default differs."""
        if isinstance(values, dict) and str(values.get("model")).startswith(NEW_MODEL):
            tuning = values.get("tuning", {})
            if isinstance(tuning, dict):
                return {**values, "tuning": {"kind": "full", **tuning}}
        return values

    @property
    def learning_rate(self) -> float:
        """The peak learning rate, with "auto" resolved."""
        if self.training.learning_rate != "auto":
            return self.training.learning_rate
        if self.model.startswith(NEW_MODEL):
            return 1e-3
        full = self.tuning.kind == "full"
        return _LEARNING_RATES.get((self.objective.kind, full), 2e-5 if full else 2e-4)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a run file. Its relative paths start at the file."""
        path = Path(path)
        if not path.is_file():
            raise StudioError(f"There is no run file at {path}.", "Give the path of a .toml file.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise StudioError(
                f"{path} is over 1 MB, too large for a run file.", "Give the path of a .toml file."
            )
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise StudioError(
                f"{path} is not valid TOML: {error}.",
                "Save it as UTF-8, with text in quotes and Windows paths in 'single quotes'.",
            ) from None
        files.check_version(path, values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
        return cls.parse(values).anchored(path.absolute().parent)

    def save(self, path: str | os.PathLike[str]) -> None:
        values = {"format_version": FORMAT_VERSION, **self.model_dump(exclude_none=True)}
        files.write_text(Path(path), tomli_w.dumps(values))

    def anchored(self, folder: Path) -> Self:
        """A copy whose relative paths are made absolute, starting at `folder`."""

        def path(value: str) -> str:
            if value.startswith(HUB_DATASET):
                return value
            return os.path.normpath(folder / Path(value).expanduser())

        def source(value: str) -> str:  # may be a Hub name
            return path(value) if value.startswith((".", "~")) or Path(path(value)).exists() else value

        data = self.data.path
        changes = {
            "model": source(self.model),
            "tokenizer": self.tokenizer and source(self.tokenizer),
            "output_dir": self.output_dir and path(self.output_dir),
            "data.path": path(data) if isinstance(data, str) else [path(one) for one in data],
            "data.validation_path": self.data.validation_path and path(self.data.validation_path),
            "objective.teacher": self.objective.teacher and source(self.objective.teacher),
        }
        return self.changed({key: value for key, value in changes.items() if value})
