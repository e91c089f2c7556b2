"""The files on this computer that a job needs, and sending them. A Hub name needs nothing: it downloads there."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from studio import paths
from studio.config import RunConfig
from studio.config.address import Address, is_on_disk
from studio.config.run import NEW_MODEL
from studio.data.sources.card import CARD
from studio.data.sources.contents import Contents, dataset_above
from studio.data.sources.repository import Repository
from studio.data.sources.splits import DOCUMENT_SUFFIXES, TABLE_SUFFIXES, suffix_of
from studio.errors import StudioError
from studio.events import Monitor
from studio.files import ARRIVING
from studio.models.lookup import provenance_of
from studio.models.source import ADAPTER_CONFIG, Adapter
from studio.remote import contents, places, transfer
from studio.remote.connection import Connection, Slot, how_to_give_up
from studio.remote.link import Link
from studio.remote.places import Places
from studio.remote.transfer import File, Outbox
from studio.results.documents import TEACHER_FILE
from studio.runs.checkpoint import OPTIMIZER, TEMPLATES
from studio.runs.folder import CONFIG, EDITS, RunFolder
from studio.runs.metrics import METRICS

_MODEL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", ".digests", ".bits")
_MODEL_FOLDERS = (TEMPLATES, "custom_generate")
_TOKENIZER_PATTERNS = (
    "*token*.json",
    "token*.model",
    "token*.py",
    "chat_template.*",
    "config.json",
    TEMPLATES,
)
_BESIDE_DATA = (TEACHER_FILE, ".gitattributes", "dataset_info.json", "state.json")


class FurtherThere(StudioError):
    """The machine has all that is here of a run, and checkpoints that never came home. `link` can fetch them."""

    def __init__(self, cause: str, remedy: str, run: RunFolder, link: Link) -> None:
        super().__init__(cause, remedy)
        self.run = run
        self.link = link


@dataclass
class _Input:
    folder: Path
    names: dict[str, None] = field(default_factory=dict)  # of the files to send, in order
    spared: set[str] = field(default_factory=set)  # not needed now, but worth keeping if they are there
    config: RunConfig | None = None  # of a run
    created: str = ""  # of a run, since one that had its path before may still be there
    names_paths: bool = False


class Inputs:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._inputs: dict[Path, _Input] = {}
        self._models: set[Path] = set()

    def add_run(self, run: RunFolder, config: RunConfig) -> None:
        """All that training it takes. `config` is to be its run.toml there."""
        self._add_run(run, contents.needed_checkpoints(run), config)
        self._add_origins(run, run.checkpoints()[-1:], with_parent=True)
        for name in filter(None, [*config.data.paths, config.data.validation_path]):
            self.add_data(name)
        for name in filter(None, [config.teacher, config.evaluation.judge]):
            self.add_model(name)
        self.add_documents(config.evaluation.documents)
        if config.tokenizer and Path(config.tokenizer).exists():
            self._add_tokenizer(Path(config.tokenizer))

    def add_model(self, name: str, *, with_parent: bool = False) -> None:
        """Any SOURCE, with the base under it. `with_parent` adds the model that its training started from."""
        path = paths.expand(name).absolute()
        if not name or name.startswith(NEW_MODEL) or path in self._models or not _exists(path):
            return
        self._models.add(path)
        folder = path if path.is_dir() else path.parent
        run = RunFolder.around(path)
        if run:
            if run.link.exists():
                cause = f"The run in {run.path} is still on another machine."
                raise StudioError(cause, "Wait for it to end, or stop it.")
            weights = run.weight_folders()[:1] if folder == run.path else [folder]
            checkpoints = [one for one in weights if one in run.checkpoints()]
            self._add_run(run, checkpoints, run.config(), skipped=OPTIMIZER)
            self._add_origins(run, weights, with_parent=with_parent)
        elif path.suffix.lower() == ".gguf":
            self._add(path, path.parent, [path])
        elif path.is_dir() or path.suffix == ".safetensors" or path.name == "config.json":
            self._add(folder, folder, _model_files(folder)).names_paths = True
            self._add_origins(None, [folder], with_parent=with_parent)

    def add_data(self, name: str) -> None:
        if Address.parse(name).on_hub:
            return
        path = Path(name)
        if path.is_file():
            above = dataset_above(path)
            card = [above[0] / CARD] if above else []
            self._add(path, above[0] if above else path.parent, [path, path.with_name(TEACHER_FILE), *card])
            return
        try:
            found = Contents(name, self._monitor)
        except StudioError as error:
            raise StudioError(error.cause, error.remedy, field="data.path") from None
        folder = found.repository.folder
        subsets = [one for key, one in found.subsets.items() if found.address.inner in ("", key)]
        data = [folder / file for one in subsets for split in one.splits.values() for file in split]
        folders = dict.fromkeys([folder, *(file.parent for file in data)])
        beside = [above / one for above in folders for one in _BESIDE_DATA]
        self._add(folder, folder, [*data, *beside, *([folder / CARD] if found.is_published else [])])

    def add_documents(self, names: Iterable[str]) -> None:
        for path in (Path(name) for name in names if is_on_disk(name)):
            if path.is_dir():
                readable = (*DOCUMENT_SUFFIXES, *TABLE_SUFFIXES)
                found = [name for name in Repository(path).sizes if suffix_of(name) in readable]
                self._add(path, path, [path / name for name in found])
            else:
                self._add(path, path.parent, [path])

    def slot(self, connection: Connection, path: Path) -> Slot:
        """Where `path` goes there. Its folder keeps its name, which messages show and some readers go by."""
        one = self._inputs.get(path) or _Input(path)
        owner = one.created or connection.machine.id  # A run is found again after its machine was forgotten.
        key = hashlib.sha256(f"{owner}{path}".encode()).hexdigest()[:16]
        return Slot(connection, f"{key}/{one.folder.name or 'files'}")

    def send(self, connection: Connection) -> Places:
        copies = Places(
            {
                str(path): str(
                    PurePosixPath(self.slot(connection, path).path, *path.relative_to(one.folder).parts)
                )
                for path, one in self._inputs.items()
            }
        )
        for path, one in self._inputs.items():
            if one.config:
                self._end_left_job(RunFolder(path), self.slot(connection, path), copies)
        for path, one in self._inputs.items():
            self._send(path, one, self.slot(connection, path), copies)
        return copies

    def _end_left_job(self, run: RunFolder, slot: Slot, copies: Places) -> None:
        """A copy there that has come further is never replaced unasked."""
        connection = slot.connection
        machine = connection.machine
        history = File.of(METRICS, contents.history(run))
        job = slot.left_job(history.size)
        if not job:
            return
        if job.step <= contents.newest_step(run):
            self._monitor.log(
                f"The copy of this run that was left on {machine.name} is no further, and ends."
            )
            connection.call("forget", job=job.name)
            return
        cause = f"{machine.name} has a copy of the run in {run.path} that went on to step {job.step:,}."
        give_up = how_to_give_up(machine, f"{connection.folder}/jobs/{job.name}")
        if job.history_start == history.checksum:
            link = Link(machine.name, job.name, slot.name, dict(copies.copies))
            raise FurtherThere(cause, f"Resume the run there, which brings that home. {give_up}", run, link)
        remedy = f"To keep that copy, fetch {slot.path} first. {give_up}"
        raise StudioError(f"{cause} This one has trained on by itself, so they cannot be joined.", remedy)

    def _send(self, path: Path, one: _Input, slot: Slot, copies: Places) -> None:
        monitor = self._monitor
        outbox = Outbox(one.folder)
        monitor.progress(f"Reading {path.name}")
        wanted = [outbox.describe(name, lambda _: monitor.check()) for name in one.names]
        if one.names_paths:
            wanted = places.translated([places.with_text(file, outbox) for file in wanted], copies.there)
        if one.config:
            wanted = [_settings(file, one.config, copies) if file.name == CONFIG else file for file in wanted]
        label = f"Sending {path.name} to {slot.connection.machine.name}"

        def send() -> None:
            transfer.copy(
                wanted, outbox, slot, lambda done, total: monitor.progress(label, done, total, "bytes")
            )
            slot.commit(wanted, sorted(one.spared))

        slot.connection.persist(send)

    def _add(self, path: Path, folder: Path, entries: Iterable[Path]) -> _Input:
        one = self._inputs.setdefault(path, _Input(folder))
        one.names |= dict.fromkeys(contents.names_under(folder, entries))
        return one

    def _add_run(self, run: RunFolder, checkpoints: list[Path], config: RunConfig, skipped: str = "") -> None:
        names = [name for name in contents.of_run(run, checkpoints) if PurePosixPath(name).name != skipped]
        one = self._add(run.path, run.path, [*(run.path / name for name in names), run.path / EDITS])
        one.spared |= {path.relative_to(run.path).as_posix() for path in run.checkpoints()}
        one.config = one.config or config.changed({"trust_remote_code": run.asks_for_trust()})
        one.created = run.status().created
        one.names_paths = True

    def _add_origins(self, run: RunFolder | None, weights: list[Path], *, with_parent: bool) -> None:
        """The base and the parent of `weights`, under each name that they may have, unless the run has copies."""
        if run and run.initial.exists():
            return
        names = []
        needs_parent = with_parent and not (run and run.initial_adapter.exists())
        for folder in [*weights, *([run.initial_adapter] if run else [])]:
            with suppress(StudioError):  # The job will say what is wrong with it.
                known = provenance_of(folder)
                adapter = Adapter.at(folder)
                names += [pin.name for pin in (known.base, needs_parent and known.parent) if pin]
                names += [adapter.base_name] if adapter else []
        if run and (needs_parent or names):
            names.append(run.config().model)
        for name in names:
            self.add_model(name)

    def _add_tokenizer(self, path: Path) -> None:
        folder = path if path.is_dir() else path.parent
        is_whole = path.is_dir() or path.name == "tokenizer.json"
        beside = [one for pattern in _TOKENIZER_PATTERNS for one in folder.glob(pattern)] if is_whole else []
        self._add(path, folder, beside if path.is_dir() else [path, *beside])


def _exists(path: Path) -> bool:
    with suppress(OSError):  # A model's files may name a folder that is another user's.
        return path.exists()
    return False


def _model_files(folder: Path) -> list[Path]:
    """No pickle is ever loaded, and no other program's optimizer."""
    entries = sorted(folder.iterdir())
    has_config = (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file()
    # The name may be one that the other machine wrote, so nothing but a model may go by it.
    if not (has_config and any(entry.suffix == ".safetensors" for entry in entries)):
        return [entry for entry in entries if entry.suffix.lower() == ".gguf"]
    suffixes = (*_MODEL_SUFFIXES, ".safetensors")
    return [
        entry
        for entry in entries
        if entry.name in _MODEL_FOLDERS
        or (entry.is_file() and entry.suffix in suffixes and entry.name not in (OPTIMIZER, ARRIVING))
    ]


def _settings(file: File, config: RunConfig, copies: Places) -> File:
    there = config.with_paths(lambda name, _: copies.there(name))
    return file.with_text(there.changed({"machine": None, "output_dir": "."}).as_toml())
