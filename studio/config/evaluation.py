"""The [evaluation] section of a run file."""

from typing import Annotated

from pydantic import Field

from studio.config.base import Section, setting
from studio.config.training import Auto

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
