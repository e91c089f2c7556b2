"""One model with the adapter merged in, as safetensors, for transformers and vLLM."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from studio import files
from studio.engine.export.examples import Examples
from studio.engine.export.formats.base import Format
from studio.engine.hardware import DTYPES
from studio.engine.model import sidecars
from studio.engine.model.merged import adapted_layers, is_tied, merged
from studio.errors import StudioError
from studio.models.source import model_files

_SHARD = "2GB"  # A shard is held in memory as it is written.


class MergedModel(Format):
    def sizes(self) -> dict[str, int]:
        count = self.subject.skeleton.num_parameters()
        return {self.subject.precision: count * DTYPES[self.subject.precision].itemsize}

    def write(self, folder: Path, examples: Examples | None) -> dict[str, Path]:
        subject, model = self.subject, self.subject.model
        dtype, tied, names = DTYPES[subject.precision], is_tied(model), list(adapted_layers(model))
        for done, name in enumerate(names):
            subject.monitor.progress("Merging the adapter", done, len(names), "layers")
            model.set_submodule(name, merged(model.get_submodule(name)).to(dtype))
        if not tied:  # Otherwise the head would be overwritten by the embeddings as the model loads.
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        elif model.config.get_text_config().tie_word_embeddings:
            model.get_output_embeddings().weight = model.get_input_embeddings().weight
        for name, weight in model.to(dtype).named_parameters():
            subject.monitor.progress("Writing the model")
            if not weight.isfinite().all():
                remedy = "Export an earlier checkpoint, or choose bf16 if this was fp16."
                raise StudioError(f"{name} holds values that are not numbers.", remedy, field="source")
        # save_pretrained refuses sampling settings that some models are published with.
        generation, model.generation_config = model.generation_config, GenerationConfig()
        own = generation.eos_token_id
        stops = [*subject.encoder.stop_ids, *(own if isinstance(own, list) else [own])]
        generation.eos_token_id = [stop for stop in dict.fromkeys(stops) if stop is not None]
        vars(model).pop("peft_config", None)
        model.save_pretrained(folder, max_shard_size=_SHARD)
        generation.to_json_file(folder / "generation_config.json")
        if header := sidecars.header(subject.source.folder):  # save_pretrained takes none.
            for path in model_files(folder):
                with files.new_file(path) as staged:
                    save_file(load_file(path), staged, {"format": "pt", **header})
        subject.tokenizer.save_pretrained(folder)
        sidecars.carry(subject.source.folder, folder)
        return {subject.precision: folder}
