"""A LoRA adapter alone as GGUF, which llama.cpp applies to a GGUF of the same base."""

import re
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel

from studio.engine import compat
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
_PLAIN_LORA = re.compile(r"^base_model\.model\.(.+?)(\.base_layer)*\.lora_[AB]\.weight$")


class GgufAdapter(AdapterFormat):
    def sizes(self) -> dict[str, int]:
        shapes = tensor_shapes(self.adapter.weights_file)
        entries = {common_name(entry.layer): entry for entry in self._tensor_map().entries}
        adapted = {common_name(_PLAIN_LORA.sub(r"\1", name)) for name in shapes}
        if not self.model.constraints.baked or not adapted <= entries.keys():
            cause = "A GGUF adapter holds only plain LoRA on the blocks: no DoRA, trained tokens, pruning or rounding."
            raise StudioError(cause, "Export the merged model as GGUF.", field="format")
        outside = sorted(layer for layer in adapted if entries[layer].block is None)
        if outside:  # llama.cpp ignores some of these in silence, such as Gemma 4's projection to each block.
            cause = (
                f"A GGUF adapter holds only plain LoRA on the blocks, and this one also adapts {outside[0]}."
            )
            raise StudioError(cause, "Export the merged model as GGUF.", field="format")
        return {"gguf-adapter": sum(4 * rows * columns for rows, columns in shapes.values())}

    def write(self, folder: Path, text: ExportText | None) -> dict[str, Path]:
        self.warn_of_base()
        tensor_map = self._tensor_map()
        alpha = float(self.adapter.config["lora_alpha"])
        tensors = {}
        for entry, lora_a, lora_b, scaling in _adapted(self.context.weights(self.model), tensor_map):
            # llama.cpp scales every layer by alpha over its rank; rsLoRA and per-layer alphas differ.
            correction = scaling * lora_b.shape[-1] / alpha
            stored_a, stored_b = entry.converted_lora(lora_a.float(), lora_b.float())
            tensors[f"{entry.name}.lora_a"] = stored_a
            tensors[f"{entry.name}.lora_b"] = stored_b * correction
        name = self.context.name
        metadata = {"general.type": "adapter", "general.name": name, "adapter.type": "lora", _ALPHA: alpha}
        shapes = {
            key: (tuple(tensor.shape), gguf.GGMLQuantizationType.F32) for key, tensor in tensors.items()
        }
        path = folder / f"{name}-lora.gguf"
        self.monitor.progress("Writing GGUF")
        with gguf_file(path, tensor_map.architecture.name, metadata, shapes) as writer:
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
                lora_b[..., entry.outputs, :] = 0
                continue
            correction = reader.fields[_ALPHA].contents() / lora_b.shape[-1] / scaling
            stored_b = stored[f"{entry.name}.lora_b"] * correction
            entry.restore_lora(lora_a, lora_b, stored[f"{entry.name}.lora_a"], stored_b)
        return model, self.context.encoder.tokenizer

    def _tensor_map(self) -> TensorMap:
        return TensorMap(self.context.skeleton, tied=True)


def _adapted(
    model: PreTrainedModel, tensor_map: TensorMap
) -> Iterator[tuple[MappedTensor, Tensor, Tensor, float]]:
    """For each tensor with LoRA: A [..., rank, inputs], B [..., outputs, rank], and the scale of B·A."""
    for entry in tensor_map.entries:
        factors = compat.lora_factors(model.get_submodule(entry.layer), entry.parameter)
        if factors:
            yield entry, *factors
