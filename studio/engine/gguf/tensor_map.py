"""Where each of a model's tensors goes in a GGUF file, and in what form."""

import math
import re
from dataclasses import dataclass

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from studio.engine.gguf.hyperparameters import assumed_query_scalar, head_size
from studio.engine.gguf.mixes import tensor_type
from studio.errors import StudioError
from studio.models.families import NOT_TEXT, family_of, gguf_obstacle

HEAD = "output.weight"
EMBEDDINGS = "token_embd.weight"


@dataclass(frozen=True)
class MappedTensor:
    name: str  # in the file
    layer: str  # in the model
    shape: tuple[int, ...]  # a matrix has a row for each output
    transposed: bool
    head: bool  # makes the logits

    @property
    def block(self) -> int | None:
        return int(self.name.split(".")[1]) if self.name.startswith("blk.") else None

    @property
    def role(self) -> str:
        return self.name.split(".")[-2]

    @property
    def parameter(self) -> str:
        return self.name.rpartition(".")[2]


def _refusal(cause: str) -> StudioError:
    return StudioError(cause, "Export it as safetensors.", field="format")


class TensorMap:
    """`entries` has the blocks in order, then the rest. Of a multimodal model, only the text model is written."""

    def __init__(self, skeleton: PreTrainedModel, *, tied: bool) -> None:
        obstacle = gguf_obstacle(skeleton.config.to_dict())
        if obstacle:
            raise _refusal(obstacle)
        family = family_of(skeleton.config.model_type).gguf
        assert family
        if not (tied or family.own_head):
            raise _refusal(
                "This model's output head differs from its embeddings, and llama.cpp would ignore it."
            )
        self.family = family
        self.config = skeleton.config.get_text_config()
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
        names = gguf.get_tensor_name_map(architecture, self.config.num_hidden_layers)
        head = EMBEDDINGS if tied else HEAD
        entries = []
        for path, tensor in skeleton.named_parameters(remove_duplicate=False):
            if re.fullmatch(NOT_TEXT, path) or (tied and path == "lm_head.weight"):
                continue
            name = names.get_name(path.replace("language_model.", ""), try_suffixes=(".weight", ".bias"))
            if not name:
                raise _refusal(f"GGUF has no place for {path}.")
            layer = path.rpartition(".")[0]
            transposed = isinstance(skeleton.get_submodule(layer), Conv1D) and tensor.dim() == 2
            shape = tuple((tensor.T if transposed else tensor).shape)
            entries.append(MappedTensor(name, layer, shape, transposed, head=name == head))
        self.entries = sorted(entries, key=lambda entry: math.inf if entry.block is None else entry.block)

    def type_of(self, entry: MappedTensor, quant: str, *, exact: bool = False) -> gguf.GGMLQuantizationType:
        layers = self.config.num_hidden_layers
        return tensor_type(quant, entry.name, entry.shape, layers=layers, head=entry.head, exact=exact)

    def size_of(self, entry: MappedTensor, quant: str, *, exact: bool = False) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(entry.shape, self.type_of(entry, quant, exact=exact)))

    def converted(self, entry: MappedTensor, tensor: Tensor) -> Tensor:
        """The model's tensor as llama.cpp wants it."""
        tensor = tensor.T if entry.transposed else tensor
        if self.family.norm_offset and entry.role.endswith("norm"):
            tensor = tensor.float() + 1
        return self.outputs_converted(entry, tensor)

    def outputs_converted(self, entry: MappedTensor, tensor: Tensor) -> Tensor:
        """The changes that act on a layer's outputs alone, and so on a LoRA's second matrix too."""
        if self.family.interleaved and entry.role in ("attn_q", "attn_k"):
            order = torch.arange(len(tensor)).view(-1, 2, head_size(self.config) // 2).mT.flatten()
            return tensor[order]
        if entry.role == self.family.query_scale:
            ratio = assumed_query_scalar(self.config, self.family) / self.config.query_pre_attn_scalar
            return tensor if ratio == 1 else tensor.float() * math.sqrt(ratio)
        return tensor
