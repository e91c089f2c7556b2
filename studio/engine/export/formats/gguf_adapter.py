"""A LoRA adapter alone as GGUF, which llama.cpp applies to a GGUF of the same base."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from peft.tuners.lora import Linear
from torch import Tensor
from transformers import PreTrainedModel

from studio.engine.export.formats.adapter import AdapterFormat
from studio.engine.export.formats.base import Reloaded
from studio.engine.export.text import ExportText
from studio.engine.gguf.tensor_map import MappedTensor, TensorMap
from studio.engine.gguf.writer import Rows, gguf_file
from studio.engine.model import sidecars
from studio.errors import StudioError
from studio.models.families import common_name
from studio.models.source import tensor_shapes

_ALPHA = "adapter.lora.alpha"


class GgufAdapter(AdapterFormat):
    def sizes(self) -> dict[str, int]:
        shapes = tensor_shapes(self.adapter.weights_file)
        layers = {entry.layer for entry in self._tensor_map().entries if entry.block is not None}
        plain = {
            common_name(f"base_model.model.{name}.lora_{part}.weight") for name in layers for part in "AB"
        }
        if not self.model.constraints.baked or not plain.issuperset(map(common_name, shapes)):
            cause = "A GGUF adapter holds only plain LoRA on the blocks: no DoRA, trained tokens, pruning or rounding."
            raise StudioError(cause, "Export the merged model as GGUF.", field="format")
        return {"gguf-adapter": sum(4 * rows * columns for rows, columns in shapes.values())}

    def write(self, folder: Path, text: ExportText | None) -> dict[str, Path]:
        self.warn_of_base()
        tensor_map = self._tensor_map()
        alpha = float(self.adapter.config["lora_alpha"])
        tensors = {}
        for entry, lora_a, lora_b, scaling in _adapted(self.context.weights(self.model), tensor_map):
            # llama.cpp scales every layer by alpha over its rank; rsLoRA and per-layer alphas differ.
            correction = scaling * len(lora_a) / alpha
            tensors[f"{entry.name}.lora_a"] = lora_a.float()
            tensors[f"{entry.name}.lora_b"] = tensor_map.outputs_converted(entry, lora_b.float()) * correction
        name = self.context.name
        metadata = {"general.type": "adapter", "general.name": name, "adapter.type": "lora", _ALPHA: alpha}
        shapes = {
            key: (tuple(tensor.shape), gguf.GGMLQuantizationType.F32) for key, tensor in tensors.items()
        }
        path = folder / f"{name}-lora.gguf"
        self.monitor.progress("Writing GGUF")
        with gguf_file(path, tensor_map.family.architecture, metadata, shapes) as writer:
            for tensor in tensors.values():
                writer.write_tensor_data(Rows(tensor.nbytes, [tensor.numpy()]))
        sidecars.carry(self.model.folder, folder, tensors.items())
        return {"gguf-adapter": path}

    def reload(self, path: Path) -> Reloaded:
        """The base with the file's matrices in place of the adapter's. The file has no tokenizer."""
        model = self.context.load(self.model)
        tensor_map = self._tensor_map()
        reader = gguf.GGUFReader(path)
        stored = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
        for entry, lora_a, lora_b, scaling in _adapted(model, tensor_map):
            if f"{entry.name}.lora_a" not in stored:  # llama.cpp leaves such a layer as it is.
                lora_b.zero_()
                continue
            # Converting numbered rows shows where each went; converting ones, what it was multiplied by.
            factors = tensor_map.outputs_converted(entry, torch.ones(len(lora_b), 1, dtype=torch.float32))
            numbers = tensor_map.outputs_converted(entry, torch.arange(len(lora_b))[:, None])
            order = (numbers / factors).round().long()[:, 0]
            correction = reader.fields[_ALPHA].contents() / len(lora_a) / scaling
            lora_a.copy_(stored[f"{entry.name}.lora_a"])
            lora_b[order] = (stored[f"{entry.name}.lora_b"] / factors * correction).to(lora_b.dtype)
        return model, self.context.encoder.tokenizer

    def _tensor_map(self) -> TensorMap:
        return TensorMap(self.context.skeleton, tied=True)


def _adapted(
    model: PreTrainedModel, tensor_map: TensorMap
) -> Iterator[tuple[MappedTensor, Tensor, Tensor, float]]:
    """For each layer with LoRA: A [rank, inputs], B [outputs, rank], and the scale of B·A."""
    for entry in tensor_map.entries:
        layer = model.get_submodule(entry.layer)
        if entry.parameter == "weight" and isinstance(layer, Linear):
            name = layer.active_adapters[0]
            yield entry, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
