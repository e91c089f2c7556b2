"""The flags that say how rows are read, for every command that takes data."""

import tomllib
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import Any

from studio.errors import StudioError

_FLAGS = {
    "--map": (
        "PART=COL",
        "a column, a path such as translation.en, or a template such as 'Classify: {text}', "
        "for prompt, answer, chosen…",
    ),
    "--unfold": ("LIST", "make an example of each item of this list, such as paragraphs.qas"),
    "--where": ("CONDITION", "keep only the rows that meet it, such as 'score >= 4'; '' keeps all"),
    "--set": ("NAME=VALUE", "a [data] setting, as max_length=512; += adds to an earlier --set"),
}
_EXAMPLES = {"--map": "prompt=question", "--set": "max_length=512", "--cell": "category=refund"}


def add_arguments(parser: ArgumentParser, flags: Iterable[str] = tuple(_FLAGS)) -> None:
    """They are gathered in `reading`, in the order given."""
    for flag in flags:
        metavar, help = _FLAGS[flag]
        parser.add_argument(
            flag,
            metavar=metavar,
            help=help,
            action="append",
            dest="reading",
            default=[],
            type=lambda text, flag=flag: (flag, text),  # type: ignore[misc]
        )


def changes(args: Namespace) -> dict[str, Any]:
    """For `DataConfig.changed`. A later flag wins, so that a remedy can be added to the end of a command."""
    from studio.config.data import part_named

    found: dict[str, Any] = {}
    for flag, text in args.reading:
        if flag == "--unfold":
            found["unfold"] = text
        elif flag == "--where":
            earlier = found["where"] if isinstance(found.get("where"), list) else []
            found["where"] = [*earlier, text] if text.strip() else []
        elif flag == "--map":
            name, choice = assignment(flag, text)
            part = part_named(name)
            found.pop(f"columns.{part}", None)
            earlier_parts = found["columns"] if isinstance(found.get("columns"), dict) else {}
            columns = {part: one for part, one in (earlier_parts | {part: choice}).items() if one}
            found = {"columns": columns} | found | {"columns": columns}  # before any --set of one part
        else:
            name, value = assignment(flag, text)
            name = name.removeprefix("data.")
            adds = name.endswith("+")
            name = name.removesuffix("+").strip()
            earlier = found.pop(name, None)
            found[name] = _joined(earlier, _value(name, value)) if adds else _value(name, value)
    return found


def _joined(earlier: Any, value: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(value, dict):
        return value | earlier | value  # in the order of the remedy
    if isinstance(earlier, list) and isinstance(value, list):
        return earlier + [one for one in value if one not in earlier]
    return value


def assignment(flag: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        missing = "column" if flag == "--map" else "value"
        raise StudioError(
            f"{flag} {text} names no {missing}: it has no equals sign.",
            f"Write it as in {flag} {_EXAMPLES[flag]}.",
        )
    return name.strip(), value


def _value(name: str, text: str) -> Any:
    if not text and "." not in name:
        return None
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text.split(",") if name == "leave_out" else text
    return (
        text if "." in name and not isinstance(value, str) else value
    )  # A label or a column may be named 1.
