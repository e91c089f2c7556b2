"""The model that is being exported, and what is known about its training."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM

from studio import files
from studio.config import RunConfig
from studio.config.export import ExportConfig
from studio.engine import hardware
from studio.engine.generate.answers import context_length
from studio.engine.model import constraints, loader
from studio.engine.text.encoder import Encoder
from studio.engine.text.tokenizer import load_tokenizer
from studio.errors import StudioError
from studio.events import Monitor, Step
from studio.models import Source
from studio.runs.folder import RunFolder, checkpoint_step

CPU = torch.device("cpu")
ADAPTER_WEIGHTS = "adapter_model.safetensors"


@contextmanager
def computing() -> Iterator[None]:
    """No gradients, and a remedy if memory runs out."""
    try:
        with torch.no_grad():
            yield
    except (RuntimeError, MemoryError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        remedy = "Close other programs, choose the CPU as the device, or turn off fitting and the check."
        raise StudioError("There is not enough memory for this export.", remedy, field="device") from None


def stored_dtype(path: Path) -> torch.dtype:
    """That of the largest tensor in a safetensors file."""
    try:
        with safe_open(path, "pt") as file:
            largest = max(map(file.get_slice, file.keys()), key=lambda part: math.prod(part.get_shape()))
    except (SafetensorError, ValueError):
        raise StudioError(f"{path} is damaged.", "Copy or download it again.", field="source") from None
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(largest.get_dtype(), torch.float32)


class Subject:
    """Everything is read on first use, so that a question about sizes loads no weights."""

    def __init__(self, source: Source, config: ExportConfig, monitor: Monitor) -> None:
        self.source, self.config, self.monitor = source, config, monitor
        self.trust: dict[str, Any] = {"trust_remote_code": config.trust_remote_code}
        self.folder = RunFolder(source.run_dir) if source.run_dir else None

    @cached_property
    def run(self) -> RunConfig | None:
        return self.folder.config() if self.folder else None

    @cached_property
    def name(self) -> str:
        """Safe in a file name, a command, a Hub name and an Ollama name."""
        title = self.folder.status().name if self.folder else Path(self.source.name).absolute().name
        words = re.findall(
            r"[a-z0-9]+(?:[._][a-z0-9]+)*", re.sub(r"\.(gguf|safetensors)$", "", title.lower())
        )
        return "-".join(words)[:64].rstrip("-._") or "model"

    @cached_property
    def device(self) -> torch.device:
        return hardware.pick_device(self.config.device)

    @cached_property
    def adapter(self) -> dict[str, Any]:
        """The adapter's settings; empty for a whole model."""
        folder = self.source.adapter_dir
        return files.read_json(folder / "adapter_config.json") if folder else {}

    @property
    def constrained(self) -> bool:
        return constraints.constrained(self.source.folder)

    @cached_property
    def model_config(self) -> Any:
        return loader.load_config(self.source, **self.trust)

    @cached_property
    def skeleton(self) -> Any:
        """The base model's layers and shapes, without weights."""
        try:
            with torch.device("meta"):
                return AutoModelForCausalLM.from_config(self.model_config, **self.trust)
        except ValueError:
            cause = f"{self.source.name} is not a causal language model."
            raise StudioError(cause, "Choose a text-generation model.", field="source") from None

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.source, **self.trust)

    @cached_property
    def encoder(self) -> Encoder:
        limit = self.run.data.max_length if self.run else 1024
        return Encoder(self.tokenizer, min(limit, context_length(self.model_config)))

    @cached_property
    def own_dtype(self) -> torch.dtype:
        path = self.source.weight_files()[0]
        if self.source.gguf_file:
            return torch.bfloat16  # Half of fp32's size, and unlike fp16 safe for any model to run in.
        if path.is_file():
            return stored_dtype(path)
        return self.model_config.dtype or torch.float32  # not downloaded yet

    @property
    def precision(self) -> str:
        """That of a merged model."""
        if self.config.precision != "auto":
            return self.config.precision
        if self.run and self.run.training.precision == "fp32":
            return "fp32"
        return next((name for name, dtype in hardware.DTYPES.items() if dtype == self.own_dtype), "fp32")

    @property
    def unpacked_dtype(self) -> torch.dtype:
        """For a model that must be held in memory rather than mapped: fp32 if there is room to spare."""
        roomy = 8 * self.skeleton.num_parameters() < hardware.memory_available(CPU)
        return torch.float32 if roomy else torch.float16

    @cached_property
    def model(self) -> Any:
        """The transformers model on the CPU, with any adapter's layers in place."""
        if self.constrained:  # Its masks and rounding act on the merged weights, which only fp32 holds.
            return loader.load_model(self.source, CPU, torch.float32, self.monitor, **self.trust)
        return self.load(self.source)

    def load(self, source: Source) -> Any:
        dtype = self.unpacked_dtype if source.gguf_file else stored_dtype(source.weight_files()[0])
        # How an export is read back is the check's business, not news.
        monitor = self.monitor if source is self.source else self.monitor.relay(lambda _: None)
        model = loader.load_base(source, CPU, dtype, monitor, **self.trust)
        if getattr(model, "hf_quantizer", None):
            try:
                model = model.dequantize()
            except NotImplementedError:
                cause = f"{source.base} is stored in a quantized form that cannot be expanded."
                remedy = "Export the adapter without a check, or train from the 16-bit model."
                raise StudioError(cause, remedy, field="source") from None
        if source.adapter_dir:
            model = loader.load_adapter(model, source)
            _require_all_used(model, source.adapter_dir / ADAPTER_WEIGHTS)
        return loader.unwrapped(model).eval().requires_grad_(False)

    def training(self) -> dict[str, Any]:
        """The fixed keys of export_metadata.json."""
        steps = [event for event in self.folder.history() if isinstance(event, Step)] if self.folder else []
        if self.folder and self.source.folder in self.folder.checkpoints():
            steps = [step for step in steps if step.step <= checkpoint_step(self.source.folder)]
        elif (
            self.folder and self.folder.status().state == "finished"
        ):  # Early stopping keeps an earlier step.
            kept = self.folder.artifact().get("step", math.inf)
            steps = [step for step in steps if step.step <= kept]
        method = "dora" if self.adapter.get("use_dora") else self.adapter.get("peft_type", "").lower()
        return {
            "base_model": self.run.model if self.run and not self.adapter else self.source.base,
            "adapter_method": method or ("full" if self.run else "none"),
            "training_epochs": math.ceil(steps[-1].epoch - 1e-9) if steps else 0,
            "final_loss": next((step.loss for step in reversed(steps) if math.isfinite(step.loss)), None),
        }


def _require_all_used(model: Any, path: Path) -> None:
    """PEFT drops in silence the tensors that its config has no place for, such as DoRA's magnitudes."""
    from peft import get_peft_model_state_dict

    with safe_open(path, "pt") as file:
        stored = set(file.keys())
    wanted = set(get_peft_model_state_dict(model, save_embedding_layers=False))
    # Saved embeddings are base weights. Tensors that PEFT renames as it loads count on both sides.
    unused = sorted(name for name in stored - wanted - set(model.state_dict()) if "base_layer" not in name)
    if len(unused) > len(wanted - stored):
        raise StudioError(
            f"{len(unused)} tensors of {path} have no place in the model, such as {unused[0]}.",
            "Restore the adapter_config.json that was saved with them, and check its base model.",
            field="source",
        )
