"""One model with the adapter merged in, as safetensors, for transformers and vLLM."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import GenerationConfig, PreTrainedModel

from studio import files
from studio.engine.export.formats.base import MergingFormat
from studio.engine.export.text import ExportText
from studio.engine.hardware import DTYPES, precision_of
from studio.engine.model import loader, published, sidecars
from studio.engine.model.merged import adapted_layers, is_tied, merged, update_kept
from studio.errors import StudioError
from studio.models.source import model_files
from studio.models.trained import Precision

_SHARD = "2GB"  # A shard is held in memory as it is written.
_ENOUGH_KEPT = 0.97  # of the update, for 16 bits to do


class MergedModel(MergingFormat):
    def sizes(self) -> dict[str, int]:
        precision = self._usual_precision()
        return {precision: self._size(precision)}

    def advice(self, kind: str) -> str:
        return super().advice(kind) or ("" if kind == "fp32" else "Export it in fp32.")

    def write(self, folder: Path, text: ExportText | None) -> dict[str, Path]:
        model = self.weights()
        precision = self._precision(model)
        files.require_space(folder, self._size(precision), "The export")
        self._merge(model, precision)
        # save_pretrained refuses sampling settings that some models are published with.
        generation = model.generation_config
        model.generation_config = GenerationConfig()
        own = generation.eos_token_id
        stops = [*self.context.encoder.stop_ids, *(own if isinstance(own, list) else [own])]
        generation.eos_token_id = [stop for stop in dict.fromkeys(stops) if stop is not None]
        vars(model).pop("peft_config", None)
        model.save_pretrained(folder, max_shard_size=_SHARD)
        published.add_unread(folder, model, self.model, self.monitor)
        published.complete(folder, self.model)
        generation.to_json_file(folder / "generation_config.json")
        header = sidecars.header(self.model.folder)
        for path in model_files(folder) if header else ():  # save_pretrained takes none.
            with files.new_file(path) as staged:
                save_file(load_file(path), staged, {"format": "pt", **header})
        self.context.encoder.tokenizer.save_pretrained(folder)
        sidecars.carry(self.model.folder, folder)
        self.model.merged_into(precision).write(folder)
        return {precision: folder}

    def _size(self, precision: Precision) -> int:
        return self.context.skeleton.num_parameters() * DTYPES[precision].itemsize

    def _usual_precision(self) -> Precision:
        asked = self.context.config.precision
        if asked != "auto":
            return asked
        return "fp32" if self.model.precision == "fp32" else precision_of(loader.stored_dtype(self.model))

    def _precision(self, model: PreTrainedModel) -> Precision:
        usual = self._usual_precision()
        if usual == "fp32" or self.context.config.precision != "auto":
            return usual
        if (
            not self.model.constraints.baked
        ):  # It is merged already, and may have been trained against a grid.
            return "fp32"
        kept = update_kept(model, DTYPES[usual])
        if kept >= _ENOUGH_KEPT:
            return usual
        self.monitor.warn(
            f"In {usual}, {1 - kept:.0%} of this small update would be rounded away, so the model is written in "
            f"fp32. A program that loads it in {usual} will lose that much too; with the adapter it will not."
        )
        return "fp32"

    def _merge(self, model: PreTrainedModel, precision: Precision) -> None:
        dtype = DTYPES[precision]
        held_as = model.dtype
        tied = is_tied(model)
        names = list(adapted_layers(model))
        for done, name in enumerate(names):
            self.monitor.progress("Merging the adapter", done, len(names), "layers")
            model.set_submodule(name, merged(model.get_submodule(name)).to(dtype))
        for section in (model.config, model.config.get_text_config()):
            if not getattr(section, "tie_word_embeddings", False):
                continue
            if tied:
                model.get_output_embeddings().weight = model.get_input_embeddings().weight
            else:  # Otherwise the head would be overwritten by the embeddings as the model loads.
                section.tie_word_embeddings = False
        if held_as != dtype:  # Otherwise what the family keeps in fp32, such as a router's bias, stays so.
            model.to(dtype)
        for name, weight in model.named_parameters():
            self.monitor.progress("Writing the model")
            if not weight.isfinite().all():
                remedy = "Export an earlier checkpoint, or choose bf16 if this was fp16."
                raise StudioError(f"{name} holds values that are not numbers.", remedy, field="source")
