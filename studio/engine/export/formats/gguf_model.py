"""The merged model as GGUF, for Ollama, LM Studio and llama.cpp. All types are written in one pass."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from studio import files
from studio.config.export import DEFAULT_QUANT, QUANTS
from studio.engine import hardware
from studio.engine.export import activations
from studio.engine.export.examples import Examples
from studio.engine.export.formats.base import Format
from studio.engine.export.modelfile import Modelfile
from studio.engine.export.subject import CPU, Subject
from studio.engine.gguf import hyperparameters, reader, vocabulary
from studio.engine.gguf.rounding import HessianFactor, encode
from studio.engine.gguf.tensor_map import MappedTensor, TensorMap
from studio.engine.gguf.writer import Rows, gguf_file
from studio.engine.model import sidecars
from studio.engine.model.merged import is_tied, merged
from studio.errors import StudioError
from studio.models import Source
from studio.results.export import modelfile_name

_UNROUNDED = ("F16", "BF16")
_LARGEST_HALF = 65504


class GgufModel(Format):
    wants_examples = True

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.trained_for = sidecars.trained_for(subject.source.folder)

    def sizes(self) -> dict[str, int]:
        config = self.subject.model_config.get_text_config()
        layout = TensorMap(self.subject.skeleton, tied=config.tie_word_embeddings)
        words = vocabulary.describe(self.subject.encoder, config.vocab_size, "", chat=False)
        items = (item for value in words.values() for item in (value if isinstance(value, list) else [value]))
        header = sum(8 + len(item.encode()) if isinstance(item, str) else 4 for item in items)
        return {
            quant: header
            + sum(layout.size_of(e, quant, exact=quant == self.trained_for) for e in layout.entries)
            for quant in QUANTS
        }

    def chosen(self) -> list[str]:
        return list(self.subject.config.quants or [self.trained_for or DEFAULT_QUANT])

    def is_rounded(self, kind: str) -> bool:
        return kind not in _UNROUNDED

    def write(self, folder: Path, examples: Examples | None) -> dict[str, Path]:
        assert examples
        subject, monitor = self.subject, self.subject.monitor
        layout = TensorMap(subject.skeleton, tied=is_tied(subject.model))
        words = vocabulary.describe(
            subject.encoder, layout.config.vocab_size, subject.name, chat=bool(examples.prompts)
        )
        paths = {quant: folder / f"{subject.name}-{quant}.gguf" for quant in self.chosen()}
        self._write_files(paths, layout, words, examples)
        window = getattr(layout.config, "sliding_window", None)
        if window and window < layout.config.max_position_embeddings and not layout.family.window_period:
            monitor.warn(
                f"llama.cpp ignores this model's sliding window, so past {window:,} tokens answers can differ."
            )
        adds_bos = words["tokenizer.ggml.add_bos_token"]
        modelfile = Modelfile(subject.encoder, adds_bos=adds_bos, system=examples.system)
        if not modelfile.faithful:
            monitor.warn("In Ollama, the prompt of a long chat will differ a little from this model's own.")
        for index, (quant, path) in enumerate(paths.items()):
            files.write_text(folder / modelfile_name(quant, index == 0), modelfile.text(path.name))
        sidecars.carry(subject.source.folder, folder, _decoded(next(iter(paths.values()))))
        return paths

    def cannot_reload(self) -> str | None:
        needed = 2 * self.subject.skeleton.num_parameters()  # Unlike safetensors, it cannot stay on the disk.
        if needed > hardware.memory_available(CPU):
            return f"reloading it needs {files.format_bytes(needed)} of free memory"
        return None

    def reload(self, path: Path) -> tuple[Any, Any]:
        source = Source(path.name, str(path), path.parent, gguf_file=path)
        return self.subject.load(source), reader.read_tokenizer(path)

    def _write_files(
        self, paths: dict[str, Path], layout: TensorMap, words: dict[str, Any], examples: Examples
    ) -> None:
        subject, architecture, entries = self.subject, layout.family.architecture, layout.entries
        values, rope = hyperparameters.describe(layout.config, layout.family)
        metadata = {
            "general.type": "model",
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **{f"distillation.{key}": value for key, value in sidecars.header(subject.source.folder).items()},
            **{f"{architecture}.{key}": value for key, value in values.items()},
            **words,
        }
        # Q8_0 has next to nothing to gain, and weights trained against a type are already on its grid.
        fitted = [quant for quant in paths if quant not in (*_UNROUNDED, "Q8_0", self.trained_for)]
        hessians: Iterator[HessianFactor | None] = repeat(None)
        if fitted and subject.config.weighting and examples.calibration:
            rows = examples.calibration
            subject.monitor.log(f"Fitting the rounding to {sum(map(len, rows)):,} tokens of the data.")
            hessians = activations.measure(subject.model, entries, rows, subject.device, subject.monitor)
        elif fitted and subject.config.weighting:
            subject.monitor.warn("There is no data to fit the rounding to. Name some for a better file.")
        with ExitStack() as stack:
            writers = {}
            for quant, path in paths.items():
                tensors = {name: (tuple(tensor.shape), Type.F32) for name, tensor in rope.items()}
                tensors |= {
                    e.name: (e.shape, layout.type_of(e, quant, exact=quant == self.trained_for))
                    for e in entries
                }
                file_type = {"general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{quant}"])}
                writers[quant] = stack.enter_context(
                    gguf_file(path, architecture, file_type | metadata, tensors)
                )
                for tensor in rope.values():
                    writers[quant].write_tensor_data(tensor.numpy())
            for done, entry in enumerate(entries):
                subject.monitor.progress("Writing GGUF", done, len(entries), "tensors")
                hessian = next(hessians)
                layer = merged(subject.model.get_submodule(entry.layer))
                weight = layout.converted(entry, getattr(layer, entry.parameter))
                for quant, writer in writers.items():
                    exact = quant == self.trained_for
                    kind = layout.type_of(entry, quant, exact=exact)
                    pieces = self._encoded(entry, weight, kind, hessian if quant in fitted else None)
                    writer.write_tensor_data(Rows(layout.size_of(entry, quant, exact=exact), pieces))

    def _encoded(
        self, entry: MappedTensor, weight: Tensor, kind: Type, hessian: HessianFactor | None
    ) -> Iterator[np.ndarray]:
        device = self.subject.device
        # Fitting loops over the columns once for each piece, so it takes larger ones.
        elements = 2**26 if device.type != "cpu" else 2**20 if hessian else 2**18
        for rows in weight.split(max(256, elements // weight.shape[-1])) if weight.dim() == 2 else [weight]:
            self.subject.monitor.check()
            rows = rows.to(device, torch.float32).contiguous()
            if not rows.abs().max() <= _LARGEST_HALF:
                cause = f"{entry.layer} holds values that are not numbers, or are far too large."
                raise StudioError(cause, "Export an earlier checkpoint.", field="source")
            yield encode(rows, kind, hessian)


def _decoded(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    for tensor in gguf.GGUFReader(path).tensors:
        yield tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type)
