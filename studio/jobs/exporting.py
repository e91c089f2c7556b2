"""Exports a source in one format, checks the files, and describes them."""

from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from studio import files, paths, staging
from studio.config.export import ExportConfig
from studio.data.provenance import teacher_of
from studio.engine import hardware
from studio.engine.evaluate.seen_rows import hand_on
from studio.engine.export import text as export_text
from studio.engine.export.card import model_card
from studio.engine.export.check import SKIPPED, Reference
from studio.engine.export.context import ExportContext, computing
from studio.engine.export.formats import FORMATS, Format
from studio.engine.model.layers import towers
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs import remote_results
from studio.jobs.outputs import resolve_for
from studio.jobs.past_exports import remember
from studio.models.lineage import provide_for_heirs
from studio.models.trained import TrainedModel
from studio.results.export import METADATA, Check, Exported, ExportOptions, ExportResult

FORMAT_VERSION = 1


def export(config: ExportConfig, monitor: Monitor | None = None) -> ExportResult:
    """The folder appears whole or not at all. A failed check is not an error: look at the result's verdict."""
    monitor = monitor or Monitor()
    out = paths.expand(config.out).resolve()
    is_here = not config.machine
    model = resolve_for("source", config.source, monitor, weights=is_here, trust=config.trust_remote_code)
    if _replaceable(out, model, config.overwrite):
        provide_for_heirs(out, monitor)
    if is_here:
        with computing():
            result = _export(ExportContext(model, config, monitor), out)
    else:
        result = remote_results.export(config, out, lambda: _make_room(out, model, config), monitor)
    remember(config.source, out)
    return result


def export_options(config: ExportConfig, monitor: Monitor) -> ExportOptions:
    """What each format would write for `config.source`, without loading its weights."""
    model = resolve_for("source", config.source, monitor, weights=False, trust=config.trust_remote_code)
    context = ExportContext(model, config, monitor)
    sizes: dict[str, int] = {}
    obstacles = {}
    for name, kind in FORMATS.items():
        try:
            sizes |= kind(context).sizes()
        except StudioError as error:
            if error.field != "format":
                raise
            obstacles[name] = error.cause
    home = model.run.exports if model.run else paths.data_dir() / "exports"
    return ExportOptions(
        context.name, home, sizes, obstacles, FORMATS["gguf"](context).chosen()[0], model.bits
    )


def _warn_if_unfinished(model: TrainedModel, monitor: Monitor) -> None:
    status = model.run.status() if model.run else None
    if status and status.state != "finished":
        monitor.warn(
            f"This run has not finished: these are its weights at step {model.step:,} of {status.total_steps:,}."
        )


def _warn_of_tools_as_text(context: ExportContext) -> None:
    if context.model.calls_tools and not context.encoder.template.has_tools:
        context.monitor.warn(
            "This model's chat template has no place for tools, so it was taught them as tagged text. "
            "Only Whetstone and a GGUF export's Modelfile offer them in that way."
        )


def _export(context: ExportContext, out: Path) -> ExportResult:
    config = context.config
    writer = FORMATS[config.format](context)
    sizes = writer.sizes()
    files.require_space(out, sum(sizes[kind] for kind in writer.chosen()), "The export")
    _warn_of_tools_as_text(context)
    text = export_text.gather(context) if config.check or writer.needs_text else None
    _warn_if_unfinished(context.model, context.monitor)  # after any refusal of the model
    reference = Reference(context, text) if text and config.check else None
    with files.new_folder(out) as folder:
        written = writer.write(folder, text)
        hand_on([context.model], folder, context.monitor)
        context.release()  # The check needs the room.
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
        _describe(context, result, folder)
        hardware.release_memory()  # Windows cannot rename a folder whose files are still mapped.
        context.monitor.check()
        _make_room(out, context.model, config)
    return result


def _make_room(out: Path, model: TrainedModel, config: ExportConfig) -> None:
    """Looks again, since much may have happened meanwhile."""
    files.remove_together(_replaceable(out, model, config.overwrite))


def _check(writer: Format, reference: Reference, kind: str, path: Path) -> Check:
    label = f"Checking {kind}"
    hardware.release_memory()
    shortfall = writer.cannot_reload()
    if shortfall:
        return replace(SKIPPED, summary=f"Not checked: {shortfall}.")
    writer.monitor.progress(label)
    try:
        return reference.compare(
            *writer.reload(path), label, rounded=writer.is_rounded(kind), advice=writer.advice(kind)
        )
    except StudioError as error:
        return Check("failed", f"Do not use it: it cannot be loaded again. {error.cause}")


def _describe(context: ExportContext, result: ExportResult, folder: Path) -> None:
    worst = next(model.check for model in result.models if model.check.verdict == result.verdict)
    metadata = {
        "format_version": FORMAT_VERSION,
        "format": result.format,
        **context.training(),
        "exported_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "check": asdict(worst),
        "models": [
            {**asdict(model), "path": model.path.relative_to(result.folder).as_posix()}
            for model in result.models
        ],
    }
    multimodal = bool(towers(context.skeleton))
    thinks = context.model.thinks
    if thinks is False and not context.encoder.template.thoughts.is_own:  # It has no thinking to turn off.
        thinks = None
    card = model_card(
        context.name,
        metadata,
        context.run,
        result.models,
        multimodal=multimodal,
        thinks=thinks,
        calls_tools=context.model.calls_tools,
        trained=context.model,
        teacher=teacher_of(context.model.run) if context.model.run else None,
    )
    files.write_text(folder / "README.md", card)
    names = sorted([METADATA, *(entry.name for entry in folder.iterdir())])
    files.write_json(folder / METADATA, metadata | {"files": names})


def _replaceable(out: Path, model: TrainedModel, overwrite: bool) -> list[Path]:
    """The files of an earlier export in `out`, its list of them last. Anything else there is refused."""
    used = [model.folder, *model.source.weight_files(), *([model.run.path] if model.run else [])]
    if any(out in (place, *place.parents) for path in used for place in (path.absolute(), path.resolve())):
        cause = f"{out} holds the model that is being exported."
        raise StudioError(cause, "Choose another folder.", field="out")
    if out == Path.cwd().resolve():  # Replacing it would leave the user's shell in a folder that is gone.
        raise StudioError(f"{out} is the working folder.", "Choose a new folder inside it.", field="out")
    if out.is_file():
        raise StudioError(f"{out} is a file.", "Choose a new or empty folder.", field="out")
    entries = out.iterdir() if out.is_dir() else ()
    present = {entry.name for entry in entries if not staging.is_staged(entry)} - {".DS_Store"}
    own = [Path(name).parts[0] for name in files.arriving(out)]
    if METADATA in present and not own:  # That of an unfinished export may be cut short.
        own = files.read_json(out / METADATA, FORMAT_VERSION).get("files", [])
    foreign = sorted(present.difference(own, [files.ARRIVING]))
    if foreign:
        cause = f"{out} holds {foreign[0]}, which no export put there."
        raise StudioError(cause, "Choose a new or empty folder.", field="out")
    if present and not overwrite:
        remedy = "Choose another folder, or replace it with --overwrite."
        raise StudioError(f"{out} already holds an export.", remedy, field="overwrite")
    return [out / name for name in sorted(present, key=lambda name: name in (METADATA, files.ARRIVING))]
