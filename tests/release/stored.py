"""Unpacks what a user of release f3de32d stored. `make_fixtures.py` describes each part."""

import functools
import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

ROOT = "/tmp/whetstone-v1"  # where the files lay when they were written
ARCHIVE = Path(__file__).with_name("v1-stored.tar.xz")
RESULTS = Path(__file__).with_name("v1-results.json")
MULTIMODAL = Path(__file__).with_name("v1-multimodal.tar.xz")
MULTIMODAL_RESULTS = Path(__file__).with_name("v1-multimodal.json")
QUESTION = "What colour is box 3?"
PROBE = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\nIt is yellow.<|im_end|>"
_TEXT = (".json", ".jsonl", ".toml", ".md")


@dataclass(frozen=True)
class Stored:
    root: Path
    project: Path

    @property
    def home(self):
        return self.root / "home"

    @property
    def base(self):
        return self.project / "base"

    def run(self, name):
        """The folder of a run, by its key in `results()["runs"]`."""
        top, _, rest = results()["runs"][name]["path"].partition("/")
        return (self.project if top == "project" else self.root / top) / rest


@functools.cache
def results():
    """What the release itself made of these files."""
    return json.loads(RESULTS.read_text(encoding="utf-8"))


@functools.cache
def _files(path):
    with tarfile.open(path) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}


def unpack(root, *, replace_root=True, project="project", archive=ARCHIVE):
    """Writes the files under `root`.

    With `replace_root` they read as if written there. Without it they still name ROOT, as after a copy
    from another computer; so do the settings and the queue, which would put new runs there.
    Another name for `project` moves that folder alone, and leaves every stored path behind.
    """
    assert replace_root or not Path(ROOT).exists(), f"{ROOT} would stand in for the moved files."
    for name, content in _files(archive).items():
        if replace_root and name.endswith(_TEXT):
            content = content.replace(ROOT.encode(), root.as_posix().encode())
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    if project != "project":
        (root / project).parent.mkdir(parents=True, exist_ok=True)
        (root / "project").rename(root / project)
    return Stored(root, root / project)
