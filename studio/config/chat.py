"""Which models to talk to, and how their answers are drawn."""

from typing import Annotated

from pydantic import Field

from studio.config.base import Section, setting, trust_setting
from studio.config.data import Thinking
from studio.config.training import Auto, Bits


class SamplingConfig(Section):
    temperature: float = setting(
        0.7,
        "Temperature",
        "Higher gives more varied answers; 0 always picks the likeliest token.",
        ge=0,
        le=5,
    )
    max_tokens: int = setting(
        512, "Length limit", "An answer is cut off after this many tokens.", ge=1, le=65_536
    )
    top_p: float = setting(
        0.95, "Top p", "Draw from the likeliest tokens that add up to this share.", gt=0, le=1
    )
    top_k: int = setting(0, "Top k", "Draw from this many of the likeliest tokens; 0 is off.", ge=0, le=10**6)
    repetition_penalty: float = setting(
        1.0, "Repetition penalty", "Above 1, tokens already seen become less likely.", ge=1, le=3
    )
    seed: Annotated[int, Field(ge=0, lt=2**31)] | None = setting(
        None, "Seed", "The same seed gives the same answer. Empty: a new one each time."
    )
    thinking: Thinking = setting(
        "auto", "Thinking", "Whether to reason first. Auto: as the model was trained."
    )


class ChatConfig(Section):
    sources: list[Annotated[str, Field(min_length=1)]] = setting(
        ..., "Models", "One source, or two to compare.", min_length=1, max_length=2
    )
    device: str = setting("auto", "Device", "auto, cpu, mps or cuda:0.")
    base_bits: Auto | Bits = setting(
        "auto", "Base model bits", "8 or 4 bits take less memory. Auto follows the run that made the model."
    )
    trust_remote_code: bool = trust_setting()
