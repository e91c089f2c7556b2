"""The [data] section of a run file."""

from typing import Literal

from studio.config.base import Section, setting

HUB_DATASET = "hf://datasets/"


class DataConfig(Section):
    path: str | list[str] = setting(
        ..., "Data", f"A file, a folder, a list of them, or {HUB_DATASET}OWNER/NAME.", min_length=1
    )
    columns: dict[str, str] = setting(
        {}, "Columns", "The column, or a template such as 'Classify: {text}', for each part. Empty: detected."
    )
    validation_split: float = setting(
        0.05,
        "Validation share",
        "The share of examples kept back to measure progress; 0 turns it off.",
        ge=0,
        lt=1,
    )
    validation_path: str | None = setting(
        None, "Validation file", "Examples to measure progress on, instead of a share.", advanced=True
    )
    max_length: int = setting(2048, "Length limit", "Tokens past this many in an example are cut off.", ge=2)
    train_on: Literal["answers", "all"] = setting(
        "answers", "Train on", "Learn only the answers, or the prompts too.", advanced=True
    )
