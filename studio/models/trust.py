"""Whether a model's own Python code may run. Only this user decides that, never a file in the model's folder."""

import hashlib
import json
from contextlib import suppress
from enum import Enum
from pathlib import Path

from studio import files, paths


class Trust(Enum):
    NO = False
    YES = True
    # A stored run asks for it. That counts only for the very code that this user has allowed before.
    AS_BEFORE = "as before"

    @classmethod
    def for_run(cls, *, chosen: bool, asked: bool) -> "Trust":
        """`chosen` is this user's setting now, and `asked` the one in the run's folder."""
        if chosen:
            return cls.YES
        return cls.AS_BEFORE if asked else cls.NO

    def allows(self, folder: Path) -> bool:
        """The value of `trust_remote_code` for loading from `folder`."""
        if self is Trust.NO:
            return False
        note = _note_for(folder)
        if self is Trust.AS_BEFORE:
            return bool(note and note.exists())
        if note:
            with suppress(OSError):  # The user will only be asked again.
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
        return True


def _note_for(folder: Path) -> Path | None:
    """An empty file, named by the code that the folder's configs point to. None if they point to none."""
    configs = [folder / "config.json", folder / "tokenizer_config.json"]
    pointers = [files.read_json(path).get("auto_map") for path in configs if path.is_file()]
    if not any(pointers):
        return None
    digest = hashlib.sha256(json.dumps(pointers, sort_keys=True).encode())
    for path in sorted(folder.rglob("*.py")):
        digest.update(
            path.relative_to(folder).as_posix().encode() + hashlib.sha256(path.read_bytes()).digest()
        )
    return paths.config_dir() / "trusted-code" / digest.hexdigest()
