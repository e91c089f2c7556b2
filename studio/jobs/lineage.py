"""What a source is called and what it was made from, without loading or downloading it."""

from pathlib import Path

from studio import files
from studio.errors import StudioError
from studio.runs.folder import RunFolder


def start_of(run: RunFolder) -> str:
    """The model as the run started."""
    initial = run.path / "initial"  # random weights, which exist nowhere else
    return str(initial) if initial.is_dir() else run.config().model


def base_of(source: str) -> str | None:
    """The model to compare a source with, where its files say."""
    folder = Path(source).expanduser()
    try:
        if run := RunFolder.around(source):
            return start_of(run)
        if (folder / "adapter_config.json").is_file():
            return files.read_json(folder / "adapter_config.json").get("base_model_name_or_path")
        export = (folder.parent if folder.is_file() else folder) / "export_metadata.json"
        return files.read_json(export).get("base_model") if export.is_file() else None
    except (StudioError, OSError):
        return None


def short_name(source: str) -> str:
    name = Path(source).name or source
    try:
        if run := RunFolder.around(source):
            whole = Path(source).expanduser().absolute() in (run.path, run.final)
            return run.status().name if whole else f"{run.status().name}, {name}"
    except (StudioError, OSError):
        pass  # Loading it will say what is wrong.
    return name
