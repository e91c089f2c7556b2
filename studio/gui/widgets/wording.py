"""Messages are written once, for the terminal and the window. This puts them in the window's words."""

import functools
import re

from studio.config import ExportConfig, RunConfig, SynthesizeConfig
from studio.config.base import Section

# A quotation may be the user's own text, and stays as it is.
_QUOTED = r"“[^”]*”|(?<!\w)'[^']*'(?!\w)|\"[^\"]*\""
_KEY = r"(?<!\S)(?:--[a-z-]+|[a-z]+[._][a-z_]+)(?=[,:;.]?(?:\s|$))"
_PARTS = re.compile(rf"{_QUOTED}|`(?P<code>[^`\n]+)`|(?P<key>{_KEY})")
_WHERE_KEYS_ARE_TYPED = re.compile(r"\.toml|run file|no setting named|Did you mean|in the window")


def _titled(model: type[Section], prefix: str = "") -> dict[str, str]:
    titles: dict[str, str] = {}
    for name, info in model.model_fields.items():
        if isinstance(info.annotation, type) and issubclass(info.annotation, Section):
            titles |= _titled(info.annotation, f"{name}.")
        elif info.title:
            titles[prefix + name] = info.title
    return titles


@functools.cache
def _titles() -> dict[str, str]:
    """By the dotted key, the bare name and the flag."""
    keys = _titled(SynthesizeConfig) | _titled(ExportConfig) | _titled(RunConfig)
    names = {key.rpartition(".")[2]: title for key, title in keys.items()}
    flags = {f"--{name.replace('_', '-')}": title for name, title in names.items()}
    return names | flags | keys | {"--save-key": "Key"}


def setting_title(key: str) -> str:
    """What forms call a setting such as "training.epochs"."""
    return _titles().get(key, key)


def for_window(text: str) -> str:
    """With quotation marks for backticks, and a setting's title for its key."""
    keeps_keys = bool(_WHERE_KEYS_ARE_TYPED.search(text))

    def reworded(part: re.Match[str]) -> str:
        if part["code"]:
            return f"“{part['code']}”"
        if part["key"] in _titles() and not keeps_keys:
            return f"“{_titles()[part['key']]}”"
        return part[0]

    return _PARTS.sub(reworded, text)
