"""Whether a model's own Python code may run. Only this user decides that, never a file in the model's folder."""

import hashlib
import json
import re
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from studio import files, paths

_REPOSITORY = re.compile(r'([\w.-]+/[\w.-]+?)(?:--|["@:])')


class Trust(Enum):
    NO = False
    YES = True
    ONCE = "once"  # for a look at a model, which leaves no lasting permission
    # A stored run asks for it. That counts only for the very code that this user has allowed before.
    AS_BEFORE = "as before"

    @classmethod
    def for_run(cls, *, chosen: bool, asked: bool) -> "Trust":
        """`chosen` is this user's setting now, and `asked` the one in the run's folder."""
        if chosen:
            return cls.YES
        return cls.AS_BEFORE if asked else cls.NO

    @classmethod
    def for_a_look(cls, chosen: bool) -> "Trust":
        return cls.ONCE if chosen else cls.NO

    def allows(self, folder: Path) -> bool:
        """The value of `trust_remote_code` for loading from `folder`."""
        if self in (Trust.NO, Trust.ONCE):
            return self is Trust.ONCE
        note = _note_for(folder)
        if self is Trust.AS_BEFORE:
            return bool(note and note.exists())
        if note:
            with suppress(OSError):  # The user will only be asked again.
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
        return True


def is_new_code(folder: Path) -> bool:
    """Whether trusting `folder` would run code that this user has not allowed before."""
    note = _note_for(folder)
    return bool(note and not note.exists())


def repositories(folder: Path) -> list[str]:
    """The Hub repositories that the folder's configs take code from. What is in those can change unnoticed."""
    return sorted(set(_REPOSITORY.findall(json.dumps(_pointers(folder)))))


def _pointers(folder: Path) -> list[Any]:
    """All that transformers would take as code to run."""
    paths = [folder / "config.json", folder / "tokenizer_config.json"]
    configs = [files.read_json(path) for path in paths if path.is_file()]
    found = [config.get("auto_map") for config in configs]
    found += [
        value
        for config in configs
        for key, value in config.items()
        if key.endswith("_implementation") and "/" in str(value)  # a kernel from the Hub
    ]
    return [*found, "custom_generate"] if (folder / "custom_generate").is_dir() else found


def _note_for(folder: Path) -> Path | None:
    """An empty file, named by the code that the folder's configs point to. None if they point to none."""
    pointers = _pointers(folder)
    if not any(pointers):
        return None
    digest = hashlib.sha256(json.dumps(pointers, sort_keys=True).encode())
    for path in sorted(folder.rglob("*.py")):
        digest.update(
            path.relative_to(folder).as_posix().encode() + hashlib.sha256(path.read_bytes()).digest()
        )
    return paths.config_dir() / "trusted-code" / digest.hexdigest()
