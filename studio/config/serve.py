"""The settings of the API server. Its key is not one of them, so that it is never stored."""

import ipaddress
from typing import Annotated

from pydantic import Field, field_validator

from studio.config.base import Section, setting, trust_setting
from studio.config.training import Auto, Bits

KEY_VARIABLE = "WHETSTONE_API_KEY"
LOOPBACK = "127.0.0.1"
MAX_MODELS = 32


class ServeConfig(Section):
    sources: list[Annotated[str, Field(min_length=1)]] = setting(
        ...,
        "Models",
        "Runs, exports or other models. Adapters on one base share its memory.",
        min_length=1,
        max_length=MAX_MODELS,
    )
    port: int = setting(8000, "Port", "0 picks one that is free.", ge=0, le=65_535)
    host: str = setting(
        LOOPBACK,
        "Address",
        "127.0.0.1 is for this computer alone. 0.0.0.0 lets others in, with a key.",
        advanced=True,
    )
    names: list[Annotated[str, Field(pattern=r"^[\w.:/@+-]{1,200}$")]] = setting(
        [], "Names", "What clients call the models, in order. Not set: their own names.", advanced=True
    )
    parallel: int = setting(
        64, "Answers at once", "Further requests wait for a place.", ge=1, le=256, advanced=True
    )
    wait_seconds: float = setting(
        60.0, "Longest wait", "Seconds until a waiting request is turned away.", ge=0, le=3600, advanced=True
    )
    device: str = setting("auto", "Device", "auto, cpu, mps or cuda:0.", advanced=True)
    base_bits: Auto | Bits = setting(
        "auto", "Base model bits", "8 or 4 bits take less memory. Auto follows each run.", advanced=True
    )
    trust_remote_code: bool = trust_setting(advanced=True)

    @field_validator("host")
    @classmethod
    def _an_address(cls, host: str) -> str:
        try:
            return LOOPBACK if host.lower() == "localhost" else str(ipaddress.ip_address(host))
        except ValueError:
            raise ValueError("Give an IP address of this computer, such as 127.0.0.1 or 0.0.0.0.") from None

    @property
    def needs_key(self) -> bool:
        return not ipaddress.ip_address(self.host).is_loopback
