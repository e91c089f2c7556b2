"""Writes and reads what is trained, in the form that transformers and PEFT load."""

import copy
from collections.abc import Mapping
from pathlib import Path

from peft import PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from studio.engine.distributed import assign
from studio.engine.model.layers import CausalLM, towers
from studio.errors import StudioError
from studio.models.families import common_name
from studio.models.source import ADAPTER_WEIGHTS


def stored_tensors(model: CausalLM) -> dict[str, Tensor]:
    """The live tensors, by their names on disk. Of tied weights, only the first is stored."""
    tensors = model.state_dict(keep_vars=True)
    if isinstance(model, PeftModel):
        return get_peft_model_state_dict(model, tensors, save_embedding_layers=False)
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}


def changing_tensors(model: CausalLM) -> dict[str, Tensor]:
    """Those of `stored_tensors` that a run can change: all but the towers', which version 1 did not store."""
    frozen = () if isinstance(model, PeftModel) else tuple(f"{name}." for name in towers(model))
    return {name: tensor for name, tensor in stored_tensors(model).items() if not name.startswith(frozen)}


def write(
    model: CausalLM, tensors: dict[str, Tensor], folder: Path, header: Mapping[str, str], *, final: bool
) -> None:
    metadata = {"format": "pt", **header}
    if isinstance(model, PeftModel):
        settings = copy.copy(model.peft_config["default"])
        settings.inference_mode = True
        settings.save_pretrained(str(folder))
        model.get_base_model().generation_config.to_json_file(folder / "generation_config.json")
        save_file(tensors, folder / ADAPTER_WEIGHTS, metadata)
        return
    # A checkpoint keeps the names that the tensors have in memory, so that `read` can put them back.
    model.save_pretrained(folder, state_dict=tensors, save_original_format=final)
    for path in folder.glob("model*.safetensors") if header else ():
        rewritten = path.with_suffix(".new")
        save_file(load_file(path), rewritten, metadata)
        rewritten.replace(path)


def read(targets: Mapping[str, Tensor], paths: list[Path]) -> None:
    """Names are matched whichever of a multimodal model's classes wrote them."""
    missing = {common_name(name): target for name, target in targets.items()}
    for path in paths:
        with safe_open(path, "pt") as file:
            stored = {common_name(name): name for name in file.keys()}  # noqa: SIM118 (not a dict)
            for name in sorted(missing.keys() & stored.keys()):
                value = file.get_tensor(stored[name])
                if value.shape == missing[name].shape:
                    assign(missing.pop(name), value)
    if missing:
        raise StudioError(
            f"The checkpoint doesn't match the model: {min(missing)} is missing or has another shape.",
            "Undo any change to the run's run.toml or base model.",
        )
