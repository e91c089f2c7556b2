"""The adapter alone, for PEFT and vLLM."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from studio import files
from studio.engine.export.examples import Examples
from studio.engine.export.formats.base import Format
from studio.engine.export.subject import ADAPTER_WEIGHTS, Subject
from studio.engine.model import sidecars
from studio.engine.text.tokenizer import load_tokenizer
from studio.errors import StudioError


def adapter_file(subject: Subject) -> Path:
    if not subject.source.adapter_dir:
        cause = "This is a whole model, with no adapter."
        raise StudioError(cause, "Export it as safetensors or GGUF.", field="format")
    return subject.source.adapter_dir / ADAPTER_WEIGHTS


class Adapter(Format):
    def sizes(self) -> dict[str, int]:
        return {"adapter": adapter_file(self.subject).stat().st_size}

    def write(self, folder: Path, examples: Examples | None) -> dict[str, Path]:
        subject = self.subject
        if subject.constrained:
            subject.monitor.warn(
                "This adapter was trained with pruned or rounded weights, which only Whetstone applies to it. "
                "For other programs, export the merged model."
            )
        if subject.source.gguf_file:
            subject.monitor.warn(
                "This adapter's base is a GGUF file, which PEFT cannot find by itself. "
                "Load the base with transformers first, or export the merged model."
            )
        subject.monitor.progress("Copying the adapter")
        shutil.copyfile(adapter_file(subject), folder / ADAPTER_WEIGHTS)
        settings = subject.adapter | {"base_model_name_or_path": subject.source.base, "inference_mode": True}
        files.write_json(folder / "adapter_config.json", settings)
        if (stops := subject.source.folder / "generation_config.json").is_file():
            shutil.copyfile(stops, folder / stops.name)
        subject.tokenizer.save_pretrained(folder)
        sidecars.carry(subject.source.folder, folder)
        return {"adapter": folder}

    def reload(self, path: Path) -> tuple[Any, Any]:
        source = replace(self.subject.source, name="the export", adapter_dir=path)
        return self.subject.load(source), load_tokenizer(source, **self.subject.trust)
