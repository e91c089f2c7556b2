"""Each fault that the export check exists to catch is planted, for each way to train."""

import json
import shutil
import unicodedata

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import normalizers
from transformers import AutoModelForCausalLM

from studio import jobs
from studio.errors import StudioError
from studio.events import Log, Monitor
from tests import tiny
from tests.commands import whetstone
from tests.export.support import divergence, export, logits
from tests.training.runs import column, held_out, stopping_at, train

FORMATS = [
    ("safetensors", {}),
    ("adapter", {}),
    ("gguf-adapter", {}),
    ("gguf", {"quants": "F16"}),
    ("gguf", {"quants": "Q8_0"}),
]
# So gentle that a file without the training is within every limit on the divergence.
GENTLE = {"training.learning_rate": 5e-4}


@pytest.fixture
def run(method, run_config, bf16_model, tmp_path):
    return train(run_config, tmp_path / "run", method | GENTLE | {"model": str(bf16_model)})


def scale_the_update(monkeypatch, share):
    """Makes every format write only this share of the adapter's update."""
    from studio.engine.export import formats

    def planted(write):
        def faulty(self, folder, text):
            loaded = self.weights() if hasattr(self, "weights") else self.context.weights(self.model)
            for name, parameter in loaded.named_parameters():
                if "lora_B" in name:
                    parameter.mul_(share)
            written = write(self, folder, text)
            for path in folder.glob("adapter_model.safetensors"):
                save_file({k: v * (share if "lora_B" in k else 1) for k, v in load_file(path).items()}, path)
            return written

        return faulty

    for kind in formats.FORMATS.values():
        monkeypatch.setattr(kind, "write", planted(kind.write))


def test_the_share_of_the_training_in_a_file_decides_its_verdict(run, tmp_path, monkeypatch):
    for share, verdict in ((1, "passed"), (0, "failed"), (0.7, "degraded")):
        with monkeypatch.context() as patch:
            scale_the_update(patch, share)
            for number, (format, settings) in enumerate(FORMATS if share != 0.7 else FORMATS[:2]):
                (written,) = export(run, tmp_path / f"{share}-{number}", format, **settings).models
                check = written.check
                assert check.kl_divergence < 0.02
                assert (format, check.verdict) == (format, verdict), check.summary
                assert check.effect_kept == pytest.approx(share, abs=0.1)
                assert check.tokens >= 256 and (
                    verdict == "failed" or f"{check.tokens} tokens" in check.summary
                )


def test_an_update_that_bf16_rounds_away_fails_and_auto_avoids_that(
    method, run_config, bf16_model, tmp_path, capsys
):
    changes = method | {"model": str(bf16_model), "training.learning_rate": 1e-5}
    run = train(run_config, tmp_path / "run", changes)
    for flags in (["safetensors", "--precision", "bf16"], ["gguf", "--quant", "BF16"]):
        code, said = whetstone(capsys, "export", run, "--out", tmp_path / flags[0], "--format", *flags)
        assert code == 1 and "the training is lost" in said
    (written,) = export(run, tmp_path / "auto", "safetensors").models
    assert (written.kind, written.check.verdict) == ("fp32", "passed")
    assert written.check.effect_kept == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("format", "settings"), [("safetensors", {}), ("gguf", {"quants": "F16"})])
def test_a_file_written_on_another_base_fails(format, settings, run, tmp_path, monkeypatch):
    from studio.engine.export.formats.base import MergingFormat

    other, weights = tiny.model(seed=1).state_dict(), MergingFormat.weights

    def swapped(self):
        loaded = weights(self)
        for name, parameter in loaded.named_parameters():
            parameter.data = other.get(name.replace(".base_layer", ""), parameter.data)
        return loaded

    monkeypatch.setattr(MergingFormat, "weights", swapped)
    assert export(run, tmp_path / "out", format, **settings).verdict == "failed"


def test_a_swapped_base_is_refused(method, run_config, tmp_path):
    base = tiny.save(tmp_path / "base")
    run = train(run_config, tmp_path / "run", method | {"model": str(base)})
    export(run, tmp_path / "adapter", "adapter")
    tiny.save(base, seed=1)
    for source in (run, tmp_path / "adapter"):
        with pytest.raises(StudioError, match="have changed"):
            export(source, tmp_path / "out", "safetensors")


@pytest.fixture(params=["fp32", "bf16"])
def whole(request, fast_at_bf16, tiny_model, bf16_model):
    """The ways to train on a base that is not packed."""
    base = tiny_model if request.param == "fp32" else bf16_model
    return {"model": str(base), "training.precision": request.param}


def test_a_fully_tuned_file_that_is_its_parent_fails(whole, run_config, tmp_path, monkeypatch):
    from studio.engine.export.formats.base import MergingFormat

    run = train(run_config, tmp_path / "run", whole | {"tuning.kind": "full", "training.learning_rate": 2e-5})
    assert export(run, tmp_path / "sound", "safetensors").models[0].check.effect_kept == pytest.approx(
        1, abs=0.01
    )
    monkeypatch.setattr(
        MergingFormat, "weights", lambda _: AutoModelForCausalLM.from_pretrained(whole["model"])
    )
    (written,) = export(run, tmp_path / "lost", "safetensors").models
    assert (written.check.verdict, written.check.kl_divergence < 0.02) == ("failed", True)


def test_a_continued_adapter_that_has_lost_only_its_last_run_fails(whole, run_config, tmp_path, monkeypatch):
    from studio.engine.export.formats.base import MergingFormat
    from studio.models.lookup import resolve

    first = train(run_config, tmp_path / "first", whole)
    second = train(
        run_config, tmp_path / "second", whole | {"model": str(first), "training.learning_rate": 1e-4}
    )
    assert export(second, tmp_path / "sound", "safetensors").verdict == "passed"
    monkeypatch.setattr(
        MergingFormat, "weights", lambda self: self.context.load(resolve(str(first), Monitor()))
    )
    assert "training is lost" in export(second, tmp_path / "lost", "safetensors").models[0].check.summary


def test_a_file_is_not_passed_without_its_control(run_config, tmp_path):
    base = tiny.save(tmp_path / "base")
    changes = {"model": str(base), "tuning.kind": "full", "training.learning_rate": 1e-5}
    run = train(run_config, tmp_path / "run", changes)
    shutil.rmtree(base)
    (written,) = export(run, tmp_path / "out", "safetensors", precision="bf16").models
    assert written.check.verdict == "degraded" and f"is not at {base}" in written.check.summary


@pytest.mark.parametrize("command", ["export", "prune", "merge"])
def test_a_model_that_is_made_from_a_run_keeps_its_control(command, run_config, bf16_model, tmp_path, capsys):
    run = train(run_config, tmp_path / "run", {"model": str(bf16_model), "training.learning_rate": 1e-5})
    arguments = {
        "export": [run, "--format", "safetensors"],
        "prune": [run, "--method", "magnitude"],
        "merge": [bf16_model, run, "--method", "linear", "--precision", "fp32"],
    }
    assert whetstone(capsys, command, *arguments[command], "--out", tmp_path / "made")[0] == 0
    (written,) = export(tmp_path / "made", tmp_path / "out", "safetensors", precision="bf16").models
    # Pruning changes far more than bf16 loses.
    assert written.check.effect_kept == pytest.approx(float(command == "prune"), abs=0.45)
    assert (written.check.verdict == "passed") == (command == "prune")
    assert ("the training's effect" in written.check.summary) == (command != "prune")


def test_rounding_that_drowns_the_training_is_never_passed(run_config, tmp_path):
    run = train(run_config, tmp_path / "run", {"training.learning_rate": 1e-5})
    (written,) = export(run, tmp_path / "out", quants="Q4_K_M").models
    assert written.check.kl_divergence < 0.1
    assert written.check.verdict == "degraded" and "may be lost" in written.check.summary


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_qlora_export_is_the_model_that_was_trained(bits, family, run_config, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    run = train(run_config, tmp_path / "run", {"model": str(base), "tuning.base_bits": bits})
    (written,) = export(run, tmp_path / "out", "safetensors").models
    validated = torch.tensor(column(run, "eval_loss")[-1]).exp().item()
    assert [written.check.trained_perplexity, written.check.perplexity] == pytest.approx(
        [validated] * 2, rel=1e-4
    )


def test_merging_qlora_into_the_original_base_is_compared_with_the_model_that_was_trained(
    run_config, tiny_model, tmp_path
):
    from peft import PeftModel
    from transformers import BitsAndBytesConfig

    run = train(run_config, tmp_path / "run", {"tuning.base_bits": 4})
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    packed = AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=nf4, device_map="cpu")
    trained = logits(PeftModel.from_pretrained(packed, run / "final").train())
    (written,) = export(run, tmp_path / "out", "safetensors", base_bits=16).models
    apart = divergence(trained, logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")))
    assert apart / 2 < written.check.kl_divergence < 2 * apart  # They are measured on different text.
    assert not written.check.summary.startswith("Matches")


def test_short_answers_are_made_up_to_enough_tokens(run_config, tmp_path):
    rows = [{"prompt": f"Box {n}?", "completion": "red"} for n in range(20)]
    changes = {
        "data.path": str(tiny.write_jsonl(tmp_path / "labels.jsonl", rows)),
        "data.validation_split": 0.1,
    }
    (written,) = export(train(run_config, tmp_path / "run", changes), tmp_path / "out", "adapter").models
    assert written.check.tokens >= 256
    assert written.check.measured_on == "held-out examples, training examples and built-in text"


def test_text_that_is_not_in_nfc_fails_no_sound_file(run_config, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.save_pretrained(base := tiny.save(tmp_path / "base"))
    letter = "\u09df"  # Bengali, which NFC takes apart
    assert unicodedata.normalize("NFC", letter) != letter
    rows = [{**row, "prompt": row["prompt"] + letter} for row in tiny.questions()]
    changes = {"model": str(base), "data.path": str(tiny.write_jsonl(tmp_path / "bn.jsonl", rows))}
    assert (
        export(train(run_config, tmp_path / "run", changes), tmp_path / "out", quants="F16").verdict
        == "passed"
    )


def test_the_export_of_an_unfinished_run_says_so(run_config, tmp_path):
    run, events = jobs.train(run_config(), stopping_at(2)).run_dir, []
    export(run, tmp_path / "out", "adapter", Monitor(events.append))
    assert Log("This run has not finished: these are its weights at step 2 of 4.", "warning") in events
    stored = json.loads((tmp_path / "out" / "export_metadata.json").read_text(encoding="utf-8"))
    assert (stored["run_finished"], stored["step"]) == (False, 2)
    assert "Unfinished" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")


def test_a_run_on_an_export_keeps_its_split_and_its_adapter_outlives_the_run(run_config, tmp_path):
    first = train(run_config, tmp_path / "first", {"training.seed": 5})
    start = export(first, tmp_path / "start", "safetensors").folder
    second = train(run_config, tmp_path / "second", {"model": str(start), "training.seed": 6})
    assert held_out(second) == held_out(first)
    adapter = export(second, tmp_path / "adapter", "adapter").folder
    assert json.loads((adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"] == str(start)
    shutil.rmtree(second)
    assert export(adapter, tmp_path / "merged", "safetensors").models[0].check.verdict == "passed"
