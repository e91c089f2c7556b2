"""One run's folder, and the list of where runs are."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from studio import files, paths
from studio.config import RunConfig
from studio.config.settings import Settings
from studio.errors import StudioError
from studio.events import Event
from studio.runs import metrics

FORMAT_VERSION = 1
RunState = Literal["running", "finished", "stopped", "failed", "interrupted"]
_CONFIG, _STATUS, _LOCK = "run.toml", "status.json", ".lock"
_OWN = (
    _CONFIG,
    _STATUS,
    metrics.METRICS,
    metrics.EVENTS,
    "artifact.json",
    "checkpoints",
    "final",
    "initial",
    "reference.safetensors",
    "tensorboard",
)


@dataclass(frozen=True)
class Status:
    state: RunState
    name: str
    created: str  # ISO 8601, with the time zone
    step: int = 0
    total_steps: int = 0
    error: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.final = self.path / "final"

    @classmethod
    def for_config(cls, config: RunConfig) -> "RunFolder":
        """The folder that a new run will use. Without `output_dir`, it is created, so that no other takes it."""
        if config.output_dir:
            return cls(config.output_dir)
        stem = re.sub(r"[^\w.-]+", "-", f"{datetime.now():%Y-%m-%d-%H%M}-{default_name(config)}")[:100]
        path, copy = Settings.load().runs_path / stem, 1
        while True:
            try:
                path.mkdir(parents=True)
                return cls(path)
            except FileExistsError:
                copy += 1
                path = path.with_name(f"{stem}-{copy}")

    @classmethod
    def around(cls, path: str | os.PathLike[str]) -> "RunFolder | None":
        """The run that `path` is, or is a file, the result or a checkpoint of."""
        start = cls(path)
        if start.exists():
            return start
        inside = [
            p
            for p in start.path.parents[:2]
            if start.path.exists() and start.path.relative_to(p).parts[0] in _OWN
        ]
        return next((folder for folder in map(cls, inside) if folder.exists()), None)

    def exists(self) -> bool:
        return (self.path / _CONFIG).is_file() and any(
            (self.path / name).is_file() for name in (_STATUS, metrics.METRICS)
        )

    def config(self) -> RunConfig:
        """The run's settings, with `output_dir` where the folder is now."""
        return RunConfig.load(self.path / _CONFIG).changed({"output_dir": str(self.path)})

    def save_config(self, config: RunConfig) -> None:
        config.changed({"output_dir": "."}).save(self.path / _CONFIG)

    def status(self) -> Status:
        status = self._stored_status()
        if status.state == "running" and not self.in_use():
            status = self._stored_status()  # It may have ended meanwhile.
            return replace(status, state="interrupted") if status.state == "running" else status
        return status

    def _stored_status(self) -> Status:
        values = files.read_json(self.path / _STATUS, FORMAT_VERSION)
        try:
            return Status(**{f.name: values[f.name] for f in fields(Status)})
        except KeyError:
            raise StudioError(f"{self.path / _STATUS} is damaged.", "Restore it from a copy.") from None

    def _write_status(self, status: Status) -> None:
        files.write_json(self.path / _STATUS, {"format_version": FORMAT_VERSION, **asdict(status)})

    def update(self, **changes: Any) -> None:
        self._write_status(replace(self._stored_status(), **changes))

    def rename(self, name: str) -> None:
        """Changes the name shown. The folder keeps its own, since other runs may build on it."""
        self.update(name=name)

    def checkpoints(self) -> list[Path]:
        """The finished checkpoints, oldest first."""
        found = [p for p in (self.path / "checkpoints").glob("step-*") if p.name[5:].isdecimal()]
        return sorted(found, key=checkpoint_step)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def weights(self) -> Path:
        """The result, or the newest checkpoint of a run that has not finished."""
        if found := [self.final] if self.final.is_dir() else self.checkpoints():
            return found[-1]
        raise StudioError(
            f"The run in {self.path} has saved no weights yet.", "Resume it first.", field="model"
        )

    def artifact(self) -> dict[str, Any]:
        return files.read_json(self.path / "artifact.json", FORMAT_VERSION)

    def save_artifact(self, values: Mapping[str, Any]) -> None:
        files.write_json(self.path / "artifact.json", {"format_version": FORMAT_VERSION, **values})

    def history(self) -> list[Event]:
        return metrics.replay(self.path)

    def in_use(self) -> bool:
        try:
            with FileLock(self.path / _LOCK, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # Nothing can be writing to a folder that cannot be written.
            return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out. The system releases the lock if this process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK)
        try:
            lock.acquire(timeout=1)  # `in_use` holds it for an instant.
        except Timeout:
            raise StudioError(
                f"Another Whetstone is using {self.path}.",
                "Wait for it, or choose another folder.",
                field="output_dir",
            ) from None
        try:
            for left in [
                *self.path.glob(f".*{files.PARTIAL}"),
                *self.path.glob(f"checkpoints/.*{files.PARTIAL}"),
            ]:
                _delete(left)
            yield
        finally:
            lock.release()

    def create(self, config: RunConfig) -> None:
        """Starts a new run here. Nothing that is already in the folder is written over."""
        if self.exists():
            raise StudioError(
                f"{self.path} already holds a run.",
                "Continue it with `whetstone resume`, or choose another output_dir.",
                field="output_dir",
            )
        if clash := [name for name in _OWN if name != _STATUS and (self.path / name).exists()]:
            raise StudioError(
                f"{self.path} holds a {clash[0]} that the run would replace.",
                "Choose an empty folder for output_dir.",
                field="output_dir",
            )
        # The status first: alone, after a kill, it is not a run, and the next start replaces it.
        self._start_status(self.path.name if config.output_dir else default_name(config))
        self.save_config(config)

    def mend_status(self) -> None:
        """The checkpoints are what matters, so a lost status must not keep a run from resuming."""
        try:
            files.read_json(self.path / _STATUS)
        except (StudioError, FileNotFoundError):
            self._start_status(self.path.name)

    def _start_status(self, name: str) -> None:
        self._write_status(Status("running", name, datetime.now().astimezone().isoformat(timespec="seconds")))

    def discard(self) -> None:
        """Undoes `create` for a run that never began, so that the corrected settings can use the folder."""
        for name in _OWN:
            _delete(self.path / name)

    def remove_if_empty(self) -> None:
        if {entry.name for entry in self.path.iterdir()} <= {_LOCK}:
            shutil.rmtree(self.path, ignore_errors=True)


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def default_name(config: RunConfig) -> str:
    data = config.data.path if isinstance(config.data.path, str) else config.data.path[0]
    earlier = RunFolder.around(config.model)
    model = re.sub(r"^\d{4}-\d\d-\d\d-\d{4}-", "", earlier.path.name if earlier else Path(config.model).name)
    return f"{Path(data).stem} on {model}"


def remember(path: Path) -> None:
    """Notes a run folder. One small file for each, so that processes never write the same one."""
    key = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    files.write_json(
        paths.data_dir() / "known-runs" / f"{key}.json", {"format_version": 1, "path": str(path)}
    )


def known_runs() -> list[Path]:
    """The folders in the runs folder, and those elsewhere that a run was trained in and that still exist."""
    found = set(Settings.load().runs_path.absolute().glob("*/"))
    for note in (paths.data_dir() / "known-runs").glob("*.json"):
        try:
            found.add(Path(files.read_json(note)["path"]))
        except (StudioError, KeyError):
            continue
    return sorted(path for path in found if (path / _STATUS).exists() or (path / _CONFIG).exists())
