"""Finished exports, read again from their folders, and how to call them. Nothing here needs torch."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from studio import files, paths
from studio.data.unanswered import snippets
from studio.errors import StudioError
from studio.jobs import ollama
from studio.models.lineage import identity_of, known_of
from studio.models.source import ADAPTER_WEIGHTS, tensor_shapes
from studio.results.export import METADATA, Exported, ExportResult
from studio.runs.folder import RunFolder

FORMAT_VERSION = 1


@dataclass(frozen=True)
class PastExport:
    result: ExportResult
    at: datetime
    step: int | None


def remember(source: str, folder: Path) -> None:
    """An export names no path of this computer, so a list in the data folder says which model it is of."""
    with (
        suppress(OSError, StudioError),
        FileLock(_index().with_suffix(".lock")),
    ):  # The export itself is safe.
        sources = _sources() | {str(folder): identity_of(source)}
        files.write_json(_index(), {"format_version": FORMAT_VERSION, "sources": sources})


def exports_of(source: str) -> list[PastExport]:
    """Newest first. Those that are gone or damaged are left out."""
    identity = identity_of(source)
    run = RunFolder.around(source)
    inside = (
        {str(path.parent.resolve()): identity for path in run.exports.glob(f"*/{METADATA}")} if run else {}
    )
    with suppress(OSError, StudioError):
        inside |= _sources()
    found = []
    for folder in (Path(folder) for folder, owner in inside.items() if owner == identity):
        with suppress(OSError, StudioError, LookupError, TypeError, ValueError):
            found.append(_read(folder))
    return sorted(found, key=lambda export: (export.at, export.result.folder), reverse=True)


def ollama_name(result: ExportResult) -> str:
    """The name that the model card gives it."""
    first = result.models[0]
    return paths.ascii_name(first.path.stem.removesuffix(f"-{first.kind}"))


def snippet(result: ExportResult, name: str | None = None) -> str:
    """A Python program that calls the export, for a GGUF as `name` in Ollama. A GGUF adapter has none."""
    model = known_of(str(result.folder))
    if result.format == "gguf":
        return snippets.for_ollama(model, name or ollama_name(result), ollama.server())
    if result.format == "gguf-adapter":
        return ""
    adapter = result.format == "adapter"
    names = tensor_shapes(result.folder / ADAPTER_WEIGHTS) if adapter else ()
    multimodal = any(".language_model." in name for name in names)
    return snippets.for_transformers(model, str(result.folder), adapter=adapter, multimodal=multimodal)


def _index() -> Path:
    return paths.data_dir() / "exports.json"


def _sources() -> dict[str, str]:
    return files.read_json(_index(), FORMAT_VERSION).get("sources", {}) if _index().exists() else {}


def _read(folder: Path) -> PastExport:
    files.require_whole(folder)
    metadata = files.read_json(folder / METADATA, FORMAT_VERSION)
    stored = [model | {"path": folder / model["path"]} for model in metadata["models"]]
    models = TypeAdapter(tuple[Exported, ...]).validate_python(stored)
    if not models or not all(model.path.exists() for model in models):
        raise FileNotFoundError(folder)
    at = datetime.fromisoformat(metadata["exported_at"]).astimezone()
    return PastExport(ExportResult(folder, metadata["format"], models), at, metadata.get("step"))
