"""What all settings share: strict frozen models, form hints, and errors that name the field."""

import difflib
from collections.abc import Mapping
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from studio.errors import StudioError


def setting(
    default: Any, title: str, help: str, *, advanced: bool = False, only: tuple[str, ...] = (), **bounds: Any
) -> Any:
    """A field with its label and help. `only` lists the values of the section's `kind` that use it."""
    hints: dict[str, Any] = {"advanced": advanced, "only": list(only)}
    return Field(default, title=title, description=help, json_schema_extra=hints, **bounds)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _words_in_any_case(cls, values: Any) -> Any:
        """Gives a choice typed as "DPO" or "Auto" its own spelling."""
        if not isinstance(values, dict):
            return values
        spelt = dict(values)
        for name, info in cls.model_fields.items():
            if isinstance(values.get(name), str):
                spelt[name] = _choices(info.annotation).get(values[name].strip().lower(), values[name])
        return spelt

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validates `values`, and raises a `StudioError` that names the first bad field."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _explain(cls, error) from None

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy. Keys are dotted, as in {"training.epochs": 2}."""
        values = self.model_dump(exclude_unset=True)
        for key, value in changes.items():
            *sections, name = key.split(".")
            table = values
            for section in sections:
                table = table.setdefault(section, {})
            table[name] = value
        return self.parse(values)


def _choices(annotation: Any) -> dict[str, str]:
    if get_origin(annotation) is Literal:
        return {word.lower(): word for word in get_args(annotation) if isinstance(word, str)}
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else ()
    return {key: word for member in members for key, word in _choices(member).items()}


def setting_names(model: type[BaseModel], prefix: str = "") -> list[str]:
    """Every dotted key of a model, sections included."""
    names = []
    for name, info in model.model_fields.items():
        names.append(prefix + name)
        if isinstance(info.annotation, type) and issubclass(info.annotation, BaseModel):
            names += setting_names(info.annotation, f"{prefix}{name}.")
    return names


def _explain(model: type[BaseModel], error: ValidationError) -> StudioError:
    names = setting_names(model)
    # A misspelt key is also reported as a missing one, and the spelling is the cause.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first = problems[0]
    place = [str(part) for part in first["loc"]]
    if first["type"] == "extra_forbidden":
        key = ".".join(place)
        misplaced = [name for name in names if name.rpartition(".")[2] == place[-1].lower()]
        nearest = misplaced or difflib.get_close_matches(key.lower(), names, 1, cutoff=0)
        return StudioError(f"There is no setting named {key}.", f"Did you mean {nearest[0]}?", field=key)
    while place and ".".join(place) not in names:  # Drops the member of a union, or an index.
        place.pop()
    key = ".".join(place)
    if first["type"] == "missing":
        key = next((name for name in names if name.startswith(f"{key}.")), key)
        return StudioError(f"The setting {key} is missing.", "Give it a value.", field=key)
    if first["type"] == "value_error":
        return StudioError(f"{key}: {first['ctx']['error']}".removeprefix(": "), field=key or None)
    wanted = [
        p["msg"].removeprefix("Input should be ") for p in problems if list(p["loc"][: len(place)]) == place
    ]
    return StudioError(
        f"{key} cannot be {first['input']!r:.80}.",
        f"It should be {', or '.join(dict.fromkeys(wanted))}.",
        field=key,
    )
