"""Works out what kind of SOURCE a name is."""

import re
from dataclasses import replace
from pathlib import Path

from studio import files
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import hub
from studio.models.source import Source, model_files
from studio.runs.folder import RunFolder

_KINDS = "Give a Hub name such as HuggingFaceTB/SmolLM2-135M-Instruct, a model folder, a run or a .gguf file."
_HUB_NAME = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(\S+\.gguf)|/)?")


def resolve(name: str, monitor: Monitor, *, weights: bool = True) -> Source:
    """Downloads what is missing; with `weights` false, only the config and the tokenizer."""
    path = _locate(name.strip(), monitor, weights)
    run = RunFolder.around(path)
    run_dir = run.path if run else None
    if run and path in (run.path, run.path / "run.toml"):
        path = run.weights()
    if path.name == "adapter_model.safetensors":
        path = path.parent
    if (path / "adapter_config.json").is_file():
        base = resolve(_base_of(path, run_dir), monitor, weights=weights)
        return replace(base, name=name, adapter_dir=path, run_dir=run_dir)
    base_name = str(path) if Path(name.strip()).expanduser().exists() else _hub_name(name.strip())
    return replace(_model(name, base_name, path, weights), run_dir=run_dir)


def _hub_name(name: str) -> str:
    return name.removeprefix("https://huggingface.co/").rstrip("/")


def _locate(name: str, monitor: Monitor, weights: bool) -> Path:
    path = Path(name).expanduser().absolute()
    if name and path.exists():
        return path
    match = _HUB_NAME.fullmatch(name)
    # "runs/typo" beside a folder named runs is a mistyped path, not a Hub name.
    mistyped = "/" in name and path.parent.is_dir()
    if not match or mistyped or match[1].endswith((".gguf", ".safetensors")):
        raise StudioError(f"There is no model at {name}.", _KINDS, field="model")
    return hub.fetch(match[1], match[2], monitor, weights=weights)


def _base_of(adapter: Path, run_dir: Path | None) -> str:
    base = files.read_json(adapter / "adapter_config.json").get("base_model_name_or_path")
    if not (adapter / "adapter_model.safetensors").is_file():
        raise StudioError(
            f"The adapter in {adapter} has no adapter_model.safetensors.", _NO_PICKLES, field="model"
        )
    remedy = "Set base_model_name_or_path in its adapter_config.json to where the base model is now."
    if not base:
        raise StudioError(f"The adapter in {adapter} doesn't name its base model.", remedy, field="model")
    path = Path(base)
    if not path.is_absolute():
        return str(base)
    # A base that lay in this run, or in a run beside it, has moved together with it.
    nearby = (
        [run_dir / path.name, *(run_dir.parent.joinpath(*path.parts[-n:]) for n in (2, 3))] if run_dir else []
    )
    for candidate in (path, *nearby):
        if candidate.exists() and not (candidate / "adapter_config.json").exists():
            return str(candidate)
    raise StudioError(f"The base model of the adapter in {adapter} is not at {base}.", remedy, field="model")


_NO_PICKLES = (
    "Whetstone loads only safetensors and GGUF, since .bin and .pt files can run code. Convert it first."
)


def _model(name: str, base: str, path: Path, weights: bool) -> Source:
    if (
        path.is_dir()
        and not (path / "config.json").is_file()
        and len(found := list(path.glob("*.gguf"))) == 1
    ):
        path = found[0]
    if path.is_file() and path.suffix.lower() == ".gguf":
        return Source(name, base, path.parent, gguf_file=path)
    if path.is_file() and path.suffix != ".safetensors" and path.name != "config.json":
        raise StudioError(f"{path} is not a model.", _KINDS, field="model")
    folder = path.parent if path.is_file() else path
    if not (folder / "config.json").is_file():
        remedy = "Put the model's config.json and tokenizer beside it." if path.is_file() else _KINDS
        raise StudioError(f"There is no config.json in {folder}.", remedy, field="model")
    expected = model_files(folder)
    if path.suffix == ".safetensors" and path not in expected:
        return Source(name, base, folder, weights_file=path)
    if weights and (missing := [file.name for file in expected if not file.is_file()]):
        remedy = _NO_PICKLES if any(folder.glob("*.bin")) else "Copy or download the model again."
        raise StudioError(f"The model in {folder} lacks {missing[0]}.", remedy, field="model")
    return Source(name, str(folder) if path.is_file() else base, folder)
