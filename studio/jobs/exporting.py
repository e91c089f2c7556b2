"""Exports a source in one format, checks the files, and describes them."""

from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from studio import files, paths
from studio.config.export import ExportConfig
from studio.engine import hardware
from studio.engine.export import examples as export_examples
from studio.engine.export.card import model_card
from studio.engine.export.check import SKIPPED, Reference
from studio.engine.export.formats import FORMATS, Format
from studio.engine.export.subject import Subject, computing
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs.outputs import resolve_for
from studio.models import Source
from studio.results.export import METADATA, Check, Exported, ExportOptions, ExportResult

FORMAT_VERSION = 1


def export(config: ExportConfig, monitor: Monitor | None = None) -> ExportResult:
    """The folder appears whole or not at all. A failed check is not an error: look at the result's verdict."""
    monitor = monitor or Monitor()
    out = Path(config.out).expanduser().resolve()
    source = resolve_for("source", config.source, monitor)
    _require_free(out, source, config.overwrite)
    with computing():
        return _export(Subject(source, config, monitor), out)


def export_options(config: ExportConfig, monitor: Monitor) -> ExportOptions:
    """What each format would write for `config.source`, without loading its weights."""
    subject = Subject(resolve_for("source", config.source, monitor, weights=False), config, monitor)
    sizes: dict[str, int] = {}
    obstacles = {}
    for name, kind in FORMATS.items():
        try:
            sizes |= kind(subject).sizes()
        except StudioError as error:
            if error.field != "format":
                raise
            obstacles[name] = error.cause
    home = (subject.source.run_dir or paths.data_dir()) / "exports"
    return ExportOptions(subject.name, home, sizes, obstacles, FORMATS["gguf"](subject).chosen()[0])


def _export(subject: Subject, out: Path) -> ExportResult:
    config = subject.config
    writer = FORMATS[config.format](subject)
    sizes = writer.sizes()
    files.require_space(out, sum(sizes[kind] for kind in writer.chosen()), "The export")
    examples = export_examples.gather(subject) if config.check or writer.wants_examples else None
    reference = Reference(subject, examples) if examples and config.check else None
    with files.new_folder(out) as folder:
        written = writer.write(folder, examples)
        vars(subject).pop("model", None)  # The check needs the room.
        models = [
            Exported(
                kind,
                out / path.relative_to(folder),
                files.folder_size(path) if path.is_dir() else path.stat().st_size,
                _check(writer, reference, kind, path) if reference else SKIPPED,
            )
            for kind, path in written.items()
        ]
        result = ExportResult(out, config.format, tuple(models))
        _describe(subject, result, folder)
        hardware.release_memory()  # Windows cannot rename a folder whose files are still mapped.
        subject.monitor.check()
        _require_free(out, subject.source, config.overwrite)  # Much may have happened since the start.
    return result


def _check(writer: Format, reference: Reference, kind: str, path: Path) -> Check:
    label = f"Checking {kind}"
    hardware.release_memory()
    if shortfall := writer.cannot_reload():
        return replace(SKIPPED, summary=f"Not checked: {shortfall}.")
    writer.subject.monitor.progress(label)
    try:
        return reference.compare(*writer.reload(path), label, rounded=writer.is_rounded(kind))
    except StudioError as error:
        return Check("failed", f"Do not use it: it cannot be loaded again. {error.cause}")


def _describe(subject: Subject, result: ExportResult, folder: Path) -> None:
    metadata = {
        "format_version": FORMAT_VERSION,
        "format": result.format,
        **subject.training(),
        "exported_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "check": asdict(
            next(model.check for model in result.models if model.check.verdict == result.verdict)
        ),
        "models": [
            {**asdict(model), "path": model.path.relative_to(result.folder).as_posix()}
            for model in result.models
        ],
    }
    files.write_text(folder / "README.md", model_card(subject.name, metadata, subject.run, result.models))
    names = sorted([METADATA, *(entry.name for entry in folder.iterdir())])
    files.write_json(folder / METADATA, metadata | {"files": names})


def _require_free(out: Path, source: Source, overwrite: bool) -> None:
    """Only an earlier export is ever replaced, and only when asked."""
    used = [source.folder, *source.weight_files(), *filter(None, [source.run_dir])]
    if any(out in (place, *place.parents) for path in used for place in (path.absolute(), path.resolve())):
        cause = f"{out} holds the model that is being exported."
        raise StudioError(cause, "Choose another folder.", field="out")
    if out == Path.cwd().resolve():  # Replacing it would leave the user's shell in a folder that is gone.
        raise StudioError(f"{out} is the working folder.", "Choose a new folder inside it.", field="out")
    if out.is_file():
        raise StudioError(f"{out} is a file.", "Choose a new or empty folder.", field="out")
    present = {entry.name for entry in out.iterdir()} - {".DS_Store"} if out.is_dir() else set()
    own = files.read_json(out / METADATA, FORMAT_VERSION).get("files", []) if METADATA in present else []
    if foreign := sorted(present.difference(own)):
        cause = f"{out} holds {foreign[0]}, which no export put there."
        raise StudioError(cause, "Choose a new or empty folder.", field="out")
    if present and not overwrite:
        remedy = "Choose another folder, or replace it with --overwrite."
        raise StudioError(f"{out} already holds an export.", remedy, field="overwrite")
