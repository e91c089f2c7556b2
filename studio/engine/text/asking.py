"""How a trained model is asked in a conversation: as in its training, unless the caller says otherwise."""

from studio.config.chat import SamplingConfig
from studio.config.data import Thinking
from studio.data.examples import Message, Tools
from studio.engine.text.encoder import Encoder
from studio.models.trained import Provenance


def with_system(messages: list[Message], default: str | None) -> list[Message]:
    """An empty system message stands for none."""
    if messages[0].get("role") == "system":
        return messages if messages[0].get("content") else messages[1:]
    return [{"role": "system", "content": default}, *messages] if default else messages


def with_temperature(model: Provenance, sampling: SamplingConfig) -> SamplingConfig:
    if model.is_greedy and "temperature" not in sampling.model_fields_set:
        return sampling.changed({"temperature": 0})
    return sampling


def can_think(model: Provenance, encoder: Encoder) -> bool:
    return encoder.template.thoughts.is_own or model.thinks is True


def prompt_for(
    model: Provenance, encoder: Encoder, messages: list[Message], tools: Tools, setting: Thinking
) -> list[int]:
    thinks = model.thinks if setting == "auto" else setting == "on"
    return encoder.prompt_ids(messages, tools, thinks, hush=setting == "off" and can_think(model, encoder))
