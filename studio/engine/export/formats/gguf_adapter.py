"""A LoRA adapter alone as GGUF, which llama.cpp applies to a GGUF of the same base."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from peft.tuners.lora import Linear
from safetensors import safe_open

from studio.engine.export.examples import Examples
from studio.engine.export.formats.adapter import adapter_file
from studio.engine.export.formats.base import Format
from studio.engine.gguf.tensor_map import MappedTensor, TensorMap
from studio.engine.gguf.writer import gguf_file
from studio.engine.model import sidecars
from studio.errors import StudioError

_ALPHA = "adapter.lora.alpha"


class GgufAdapter(Format):
    def sizes(self) -> dict[str, int]:
        path, names = (
            adapter_file(self.subject),
            {entry.layer for entry in self._layout().entries if entry.block is not None},
        )
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (not a dict)
        plain = {f"base_model.model.{name}.lora_{part}.weight" for name in names for part in "AB"}
        if self.subject.constrained or not shapes.keys() <= plain:
            cause = "A GGUF adapter holds only plain LoRA on the blocks: no DoRA, trained tokens, pruning or rounding."
            raise StudioError(cause, "Export the merged model as GGUF.", field="format")
        return {"gguf-adapter": sum(4 * rows * columns for rows, columns in shapes.values())}

    def write(self, folder: Path, examples: Examples | None) -> dict[str, Path]:
        subject, layout = self.subject, self._layout()
        alpha, tensors = float(subject.adapter["lora_alpha"]), {}
        for entry, down, up, scaling in self._adapted(subject.model, layout):
            # llama.cpp scales every layer by alpha over its rank; rsLoRA and per-layer alphas differ.
            tensors[f"{entry.name}.lora_a"] = down.float()
            tensors[f"{entry.name}.lora_b"] = layout.outputs_converted(entry, up.float()) * (
                scaling * len(down) / alpha
            )
        metadata = {
            "general.type": "adapter",
            "general.name": subject.name,
            "adapter.type": "lora",
            _ALPHA: alpha,
        }
        shapes = {
            name: (tuple(tensor.shape), gguf.GGMLQuantizationType.F32) for name, tensor in tensors.items()
        }
        path = folder / f"{subject.name}-lora.gguf"
        subject.monitor.progress("Writing GGUF")
        with gguf_file(path, layout.family.architecture, metadata, shapes) as writer:
            for tensor in tensors.values():
                writer.write_tensor_data(tensor.numpy())
        sidecars.carry(subject.source.folder, folder, tensors.items())
        return {"gguf-adapter": path}

    def reload(self, path: Path) -> tuple[Any, Any]:
        """The base with the file's matrices in place of the adapter's. The file has no tokenizer."""
        model, layout, reader = self.subject.load(self.subject.source), self._layout(), gguf.GGUFReader(path)
        stored = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
        for entry, down, up, scaling in self._adapted(model, layout):
            # Converting numbered rows shows where each went; converting ones, what it was multiplied by.
            ones = layout.outputs_converted(entry, torch.ones(len(up), 1, dtype=torch.float32))
            order = (
                (layout.outputs_converted(entry, torch.arange(len(up))[:, None]) / ones).round().long()[:, 0]
            )
            down.copy_(stored[f"{entry.name}.lora_a"])
            scale = reader.fields[_ALPHA].contents() / len(down) / scaling
            up[order] = (stored[f"{entry.name}.lora_b"] / ones * scale).to(up.dtype)
        return model, self.subject.tokenizer

    def _layout(self) -> TensorMap:
        return TensorMap(self.subject.skeleton, tied=True)

    @staticmethod
    def _adapted(
        model: Any, layout: TensorMap
    ) -> Iterator[tuple[MappedTensor, torch.Tensor, torch.Tensor, float]]:
        for entry in layout.entries:
            if entry.parameter == "weight" and isinstance(layer := model.get_submodule(entry.layer), Linear):
                name = layer.active_adapters[0]
                yield entry, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
