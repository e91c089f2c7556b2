"""Settings for finding a model to start from."""

from typing import Literal

from studio.config.base import Section, setting
from studio.config.run import RunConfig

Goal = Literal["example", "preference", "text", "distill"]


class FindConfig(Section):
    words: str = setting("", "Words", "Searches the Hub's names for them. Without any, suggests models.")
    goal: Goal = setting(
        "example", "Goal", "Learning from text starts best from a base model, the rest from a chat one."
    )
    run: RunConfig | None = setting(
        None, "Run", "The run that must fit, whatever its model. By default, LoRA."
    )
    longest: int | None = setting(None, "Longest example", "In tokens. By default, the run's limit.", ge=1)
    folder: str | None = setting(
        None, "Folder", "A model or a run on this computer, to judge and list first."
    )
