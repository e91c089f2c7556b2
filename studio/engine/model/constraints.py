"""Layers that compute with masked and rounded weights: kept zeros, and quantization-aware training.

With LoRA the constraint applies to the merged weight, since that is what an export holds. The layers keep
their class and their parameters' names, so checkpoints stay ordinary ones.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from studio.config import QuantizationConfig
from studio.engine import compat
from studio.engine.distributed import whole
from studio.engine.model import sidecars
from studio.engine.model.fake_quantizer import FakeQuantizer, straight_through
from studio.engine.model.layers import CausalLM, blocks, compressible, is_quantized, linears, matrix, plain
from studio.errors import StudioError
from studio.models.trained import Constraints, TrainedModel

Rounding = Callable[[Tensor], Tensor]
GGUF_BLOCK = 32  # rows that are no multiple of this are exported unrounded
_CHANCE_ZEROS = 0.005  # a layer with fewer was not pruned


def _gguf_rounding(kind: str) -> Rounding:
    from studio.engine.gguf.rounding import round_trip

    return partial(straight_through, rounding=lambda weight: round_trip(weight, kind))


def _rounding(config: QuantizationConfig, inputs: int) -> Rounding | None:
    if config.kind == "custom":
        # A new quantizer each time: the scales follow the weights, and there is no state to save.
        return lambda weight: FakeQuantizer(
            config.bits, config.symmetric, granularity=config.granularity, group_size=config.group_size
        )(weight)
    return None if config.kind == "none" or inputs % GGUF_BLOCK else _gguf_rounding(config.kind)


class ConstrainedLayer:
    """One layer's mask and rounding."""

    def __init__(self, layer: nn.Module, quantization: QuantizationConfig, off: Callable[[], bool]) -> None:
        self._layer = weakref.ref(layer)  # The layer holds this; a cycle would keep a model in memory.
        self._off = off
        self.removed: Tensor | None = None
        self.shape = self.base().shape
        self.rounding = _rounding(quantization, self.shape[1])

    @property
    def layer(self) -> LoraLayer | nn.Linear:
        return self._layer()

    def base(self) -> Tensor:
        layer = plain(self.layer)
        if not layer.weight.is_floating_point():
            from studio.engine.model.low_bit import dense_weight

            room = torch.empty(layer.out_features, layer.in_features, device=layer.weight.device)
            return dense_weight(layer, room)
        weight = layer.weight
        return weight.T if isinstance(layer, Conv1D) else weight

    def masked(self) -> Tensor:
        """W + s·B·A, with DoRA each row rescaled to its magnitude, without the removed entries; in fp32."""
        layer = self.layer
        weight = self.base().float()
        if isinstance(layer, LoraLayer):
            name = layer.active_adapters[0]
            with torch.autocast(weight.device.type, enabled=False):
                up = layer.lora_B[name].weight.float() * layer.scaling[name]
                weight = weight.addmm(up, layer.lora_A[name].weight.float())
            if name in layer.lora_magnitude_vector:
                lengths = weight.detach().norm(dim=1).clamp(min=1e-12)
                weight = weight * (layer.lora_magnitude_vector[name].weight / lengths)[:, None]
        return weight if self.removed is None else torch.where(self.removed, 0, weight)

    def weight(self) -> Tensor:
        return self.rounding(self.masked()) if self.rounding else self.masked()

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        if self._off():
            return type(layer).forward(layer, x)
        result = nn.functional.linear(x, self.weight().to(x.dtype), plain(layer).bias)
        if layer.training and isinstance(layer, LoraLayer):
            name = layer.active_adapters[0]
            if isinstance(dropout := layer.lora_dropout[name], nn.Dropout):
                # A merged weight has no adapter input to drop, so dropout's effect is added beside it.
                noise = (dropout(x) - x).to(layer.lora_A[name].weight.dtype)
                result = result + (layer.lora_B[name](layer.lora_A[name](noise)) * layer.scaling[name]).to(
                    result
                )
        return result

    def attach(self) -> None:
        vars(self.layer)["forward"] = self.forward
        compat.set_merge(self.layer, self._unload)

    def detach(self) -> None:
        if isinstance(getattr(vars(self.layer).get("forward"), "__self__", None), ConstrainedLayer):
            del vars(self.layer)["forward"]
            compat.set_merge(self.layer, None)

    @torch.no_grad()
    def bake(self) -> None:
        """Stores the weight that the layer computes with."""
        matrix(self.layer).copy_(self.weight())
        self.detach()

    def _unload(self, merge: bool, **_: Any) -> nn.Module:
        if merge:
            self.bake()
        self.detach()
        return plain(self.layer)


class ConstrainedLayers:
    """Those of all the linear layers in a model's blocks, but for routers."""

    def __init__(
        self, model: CausalLM, quantization: QuantizationConfig, *, whole_routers: bool = True
    ) -> None:
        self.quantization = quantization
        self._whole_routers = whole_routers
        self.own_masks = False  # whether the masks say more than the base's zeros do
        self._model = model
        found = dict((compressible if whole_routers else linears)(blocks(model)))
        adapted = next((weakref.ref(one) for one in found.values() if isinstance(one, LoraLayer)), None)
        self.has_adapter = adapted is not None

        def off() -> bool:  # Under PEFT's disable_adapter, the model is the plain base.
            return bool(adapted and getattr(adapted(), "disable_adapters", False))

        self.layers = {name: ConstrainedLayer(layer, quantization, off) for name, layer in found.items()}

    @property
    def masked(self) -> bool:
        return any(one.removed is not None for one in self.layers.values())

    def keep_zeros(self) -> None:
        for one in self.layers.values():
            zeros = one.base() == 0
            if whole(zeros.sum()) > _CHANCE_ZEROS * zeros.numel():
                one.removed = zeros

    def attach(self) -> None:
        """Replaces any earlier constraints. Layers that have nothing to do stay as fast as they were."""
        for one in self.layers.values():
            one.detach()
            if one.rounding or one.removed is not None:
                one.attach()

    def bake(self) -> None:
        for one in self.layers.values():
            one.bake()
        self.round_embeddings()

    @torch.no_grad()
    def round_embeddings(self) -> None:
        """A GGUF file of a model trained against its type holds the embeddings and the head as Q8_0."""
        if self.quantization.kind in ("none", "custom"):
            return
        for layer in (self._model.get_input_embeddings(), self._model.get_output_embeddings()):
            # Under any wrapper of PEFT's, whose own `weight` may be a copy.
            weight = next(m for m in layer.modules() if isinstance(m, (nn.Embedding, nn.Linear))).weight
            if weight.shape[1] % GGUF_BLOCK == 0:
                for rows in weight.split(4096):
                    rows.copy_(_gguf_rounding("Q8_0")(rows.float()))

    def save(self, folder: Path, *, baked: bool) -> None:
        """`baked` says that the weights in `folder` are already masked and rounded."""
        stored = Constraints(self.quantization, baked=baked, whole_routers=self._whole_routers)
        if self.masked and not baked:
            stored = replace(stored, zeros="file" if self.own_masks else "base")
        stored.write(folder)
        if stored.zeros == "file":
            packed = {
                name: np.packbits(one.removed.cpu().numpy())
                for name, one in self.layers.items()
                if one.removed is not None
            }
            save_file(packed, folder / sidecars.MASKS)

    def load_masks(self, folder: Path) -> None:
        path = folder / sidecars.MASKS
        try:
            packed = load_file(path)
        except (OSError, SafetensorError):
            raise StudioError(f"{path} is missing or damaged.", "Restore it from a copy.") from None
        self.own_masks = True
        for name, one in self.layers.items():
            if name in packed:
                bits = np.unpackbits(packed[name], count=one.shape.numel())
                one.removed = torch.from_numpy(bits).view(one.shape).to(matrix(one.layer).device, torch.bool)


def restore(loaded: CausalLM, model: TrainedModel) -> None:
    """Makes `loaded` compute, and merge, as `model` did in training."""
    stored = model.constraints
    if stored.baked:
        return
    layers = ConstrainedLayers(loaded, stored.quantization, whole_routers=stored.whole_routers)
    if not layers.has_adapter:
        if not is_quantized(loaded):
            layers.bake()
        return
    if stored.zeros == "file":
        layers.load_masks(model.folder)
    elif stored.zeros:
        layers.keep_zeros()
    layers.attach()
    layers.round_embeddings()
