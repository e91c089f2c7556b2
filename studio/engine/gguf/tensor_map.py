"""Where each of a model's tensors goes in a GGUF file, and in what form. Every change can be undone."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from studio.engine.gguf.hyperparameters import assumed_query_scalar, settings_of
from studio.engine.gguf.mixes import Mix
from studio.errors import StudioError
from studio.models.architectures.record import ConfigJson, Order, Place, Shape
from studio.models.families import architecture_of, gguf_obstacle

HEAD = "output.weight"
EMBEDDINGS = "token_embd.weight"
_IN_BLOCK = re.compile(r"(?:layers|h)\.(\d+)\.(.+)")
_ALL = slice(None)

Index = slice | Tensor


@dataclass(frozen=True, eq=False)
class MappedTensor:
    """The file's tensor is `scale * values(model's[outputs, inputs])`. Experts add a first dimension to both."""

    name: str  # in the file
    path: str  # in the model
    place: Place
    shape: Shape  # a matrix has a row for each output
    outputs: Index
    inputs: Index
    scale: float
    head: bool  # makes the logits

    @property
    def block(self) -> int | None:
        return int(self.name.split(".")[1]) if self.name.startswith("blk.") else None

    @property
    def layer(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def parameter(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def is_unchanged(self) -> bool:
        return self.place == Place(self.place.name) and self.scale == 1

    def converted(self, tensor: Tensor) -> Tensor:
        """The model's tensor as llama.cpp wants it. Where it can be, it is a view."""
        tensor = self._selected(tensor)
        if self.place.values == "plus_one":
            tensor = tensor.float() + 1
        elif self.place.values == "decay":
            tensor = -tensor.float().exp()
        return (tensor if self.scale == 1 else tensor.float() * self.scale).reshape(self.shape)

    def restore(self, tensor: Tensor, stored: Tensor) -> None:
        """Fills the part of the model's `tensor` that the file's holds."""
        stored = stored.reshape(self._selected(tensor.to("meta")).shape)
        if self.scale != 1:
            stored = stored / self.scale
        if self.place.values == "plus_one":
            stored = stored - 1
        elif self.place.values == "decay":
            stored = (-stored).log()
        (tensor.mT if self.place.transposed else tensor)[self._index] = stored.to(tensor.dtype)

    def converted_lora(self, lora_a: Tensor, lora_b: Tensor) -> tuple[Tensor, Tensor]:
        """Given A [..., rank, inputs] and B [..., outputs, rank], those whose product is the converted update."""
        return lora_a[..., self.inputs], lora_b[..., self.outputs, :] * self.scale

    def restore_lora(self, lora_a: Tensor, lora_b: Tensor, stored_a: Tensor, stored_b: Tensor) -> None:
        lora_a[..., self.inputs] = stored_a.to(lora_a.dtype)
        lora_b[..., self.outputs, :] = (stored_b / self.scale).to(lora_b.dtype)

    def _selected(self, tensor: Tensor) -> Tensor:
        return (tensor.mT if self.place.transposed else tensor)[self._index]

    @property
    def _index(self) -> tuple[Index, ...]:
        return _index(self.place, self.outputs, self.inputs)


def _index(place: Place, outputs: Index, inputs: Index) -> tuple[Index, ...]:
    return (*[_ALL] * _output_axis(place), outputs, *([inputs] if place.inputs else []))


def _output_axis(place: Place) -> int:
    """Experts' weights and biases have the expert first."""
    return int("_exps." in place.name and not place.name.endswith(".scale"))


def _rotary_pairs(config: ConfigJson, size: int) -> list[int]:
    return torch.arange(size).view(-1, 2, config["head_dim"] // 2).mT.flatten().tolist()


def _refusal(cause: str) -> StudioError:
    return StudioError(cause, "Export it as safetensors.", field="format")


class TensorMap:
    """`entries` has the blocks in order, then the rest. Of a multimodal model, only the text model is written."""

    def __init__(self, skeleton: PreTrainedModel, *, tied: bool) -> None:
        whole = skeleton.config.to_dict()
        obstacle = gguf_obstacle(whole)
        if obstacle:
            raise _refusal(obstacle)
        architecture = architecture_of(whole)
        assert architecture
        if not (tied or architecture.own_head):
            raise _refusal(
                "This model's output head differs from its embeddings, and llama.cpp would ignore it."
            )
        self.architecture = architecture
        self.config = skeleton.config.get_text_config()
        self._settings = settings_of(self.config)
        self._skeleton = skeleton
        self._tied = tied
        number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
        self._names = gguf.get_tensor_name_map(number, self.config.num_hidden_layers)
        self.entries = sorted(self._mapped(), key=lambda one: math.inf if one.block is None else one.block)
        experts = self._settings.get(architecture.counts.get("expert_count", "")) or 0
        self._mix = Mix([entry.name for entry in self.entries], self.config.num_hidden_layers, experts)

    def type_of(self, entry: MappedTensor, quant: str, *, exact: bool = False) -> gguf.GGMLQuantizationType:
        return self._mix.type_of(quant, entry.name, entry.shape, exact=exact)

    def size_of(self, entry: MappedTensor, quant: str, *, exact: bool = False) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(entry.shape, self.type_of(entry, quant, exact=exact)))

    def _mapped(self) -> Iterator[MappedTensor]:
        modules = {module: name for name, module in self._skeleton.named_modules()}
        decoder = modules[self._skeleton.get_decoder()]
        head = f"{modules[self._skeleton.get_output_embeddings()]}.weight"
        for path, tensor in self._skeleton.state_dict().items():
            if path == head and not self._tied:
                yield self._entry(HEAD, path, Place(HEAD), tensor)
            elif path.startswith(f"{decoder}."):
                within = path.removeprefix(f"{decoder}.")
                in_block = _IN_BLOCK.fullmatch(within)
                places: Sequence[Place] = self.architecture.places.get(in_block[2], ()) if in_block else ()
                for place in places or [self._usual_place(path, within, tensor)]:
                    name = f"blk.{in_block[1]}.{place.name}" if in_block else place.name
                    yield self._entry(name, path, place, tensor)

    def _usual_place(self, path: str, within: str, tensor: Tensor) -> Place:
        names = (
            self._names.get_name(one, try_suffixes=(".weight", ".bias")) for one in (f"model.{within}", path)
        )
        found = next(filter(None, names), None)
        if not found:
            raise _refusal(f"GGUF has no place for {path}.")
        name = re.sub(r"^blk\.\d+\.", "", found)
        role = name.partition(".")[0]
        layer = self._skeleton.get_submodule(path.rpartition(".")[0])
        return Place(
            name,
            transposed=isinstance(layer, Conv1D) and tensor.dim() == 2,
            outputs=_rotary_pairs if self.architecture.interleaved and role in ("attn_q", "attn_k") else None,
            values="plus_one" if self.architecture.norm_offset and role.endswith("norm") else None,
        )

    def _entry(self, name: str, path: str, place: Place, tensor: Tensor) -> MappedTensor:
        tensor = (tensor.mT if place.transposed else tensor).to("meta")
        outputs = self._ordered(place.outputs, tensor.shape[_output_axis(place)])
        inputs = self._ordered(place.inputs, tensor.shape[-1])
        shape = tuple(tensor[_index(place, outputs, inputs)].shape)
        scale = 1.0
        if place.name.partition(".")[0] == self.architecture.query_scale:
            assumed = assumed_query_scalar(self._settings, self.architecture)
            scale = math.sqrt(assumed / self._settings["query_pre_attn_scalar"])
        shape = place.shape(shape) if place.shape else shape
        head = name == (EMBEDDINGS if self._tied else HEAD)
        return MappedTensor(name, path, place, shape, outputs, inputs, scale, head)

    def _ordered(self, order: Order | None, size: int) -> Index:
        indices = order(self._settings, size) if order else range(size)
        if isinstance(indices, range):  # A slice copies nothing.
            return slice(indices.start, indices.stop, indices.step)
        return torch.tensor(indices)
