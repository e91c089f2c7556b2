"""The [evaluation] section of a run file, and the settings for measuring any source."""

from typing import Annotated

from pydantic import Field

from studio.config.base import Section, setting, trust_setting
from studio.config.data import DataConfig
from studio.config.training import Auto, Bits, Count

Prompt = Annotated[str, Field(min_length=1, max_length=20_000)]
Seconds = Annotated[float, Field(gt=0)]


class EvaluationConfig(Section):
    verdict: bool = setting(True, "Verdict", "Compare the tuned model with its base when the run ends.")
    verdict_seconds: Auto | Seconds = setting(
        "auto",
        "Verdict time",
        "Seconds to spend on the verdict. Auto takes a fifth of the training time, from 20 seconds to 5 minutes.",
        advanced=True,
    )
    samples: int = setting(
        3, "Samples", "Prompts to answer at each validation; 0 turns it off.", advanced=True, ge=0, le=16
    )
    prompts: list[Prompt] = setting(
        [],
        "Pinned prompts",
        "Your own prompts for the samples. Empty: from the data.",
        advanced=True,
        max_length=16,
    )
    sample_tokens: Auto | Annotated[int, Field(ge=1, le=4096)] = setting(
        "auto",
        "Sample length",
        "Tokens in each sample. Auto keeps them cheap next to the training.",
        advanced=True,
    )


class VerdictConfig(Section):
    """Compares a run with the model that it started from, on the examples that it held out."""

    run_dir: str = setting(..., "Run", "The run's folder.", min_length=1)
    trust_remote_code: bool = trust_setting()


class EvaluateConfig(Section):
    source: str = setting(..., "Model", "A run, a checkpoint, a Hub name, a folder or a file.", min_length=1)
    data: DataConfig  # All of `path` is measured; the validation settings are not used.
    against: str | None = setting(None, "Compare with", "A model with the same tokens, such as the base.")
    limit: Count | None = setting(None, "Examples", "Measure this many, picked at random. Empty: all.")
    answers: Auto | Annotated[int, Field(ge=0)] = setting(
        "auto",
        "Answers",
        "How many answers to write. Auto writes 16, or 256 short ones, for at most 30 seconds.",
    )
    device: str = setting("auto", "Device", "auto, cpu, mps or cuda:0.")
    base_bits: Auto | Bits = setting(
        "auto", "Base model bits", "8 or 4 bits take less memory. Auto follows the run that made the model."
    )
    trust_remote_code: bool = trust_setting()
