"""The verdict, eval, chat and pruning use the model as it was trained, and notice when it is not there."""

import json
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load, save_file
from transformers import AutoModelForCausalLM

from studio import jobs
from studio.config import ChatConfig, PruneConfig
from studio.errors import StudioError
from tests import tiny
from tests.commands import as_json, whetstone
from tests.training.runs import column, train

# An update far below half a step of bf16 for most weights
SMALL = {"training.learning_rate": 3e-5, "data.validation_split": 0.5}


@pytest.fixture
def many(tmp_path):
    return {"data.path": str(tiny.write_jsonl(tmp_path / "many.jsonl", tiny.questions(200)))}


def gain(verdict):
    return verdict["base"]["loss"] - verdict["loss"]


def test_the_verdict_finds_the_gain_that_validation_saw(
    method, many, run_config, bf16_model, tmp_path, capsys
):
    run = train(run_config, tmp_path / "run", method | SMALL | many | {"model": str(bf16_model)})
    first, *_, last = column(run, "eval_loss")
    assert gain(as_json(capsys, "eval", run)) == pytest.approx(first - last, rel=0.15)
    compared = as_json(
        capsys, "eval", run, "--data", many["data.path"], "--against", bf16_model, "--answers", 0
    )
    assert gain(compared) == pytest.approx(first - last, rel=0.25)


def test_a_qlora_run_is_measured_on_the_base_that_it_was_trained_on(
    many, run_config, tmp_path, monkeypatch, capsys
):
    from studio.engine.model import loader

    run = train(run_config, tmp_path / "run", many | {"tuning.base_bits": 4})
    first, *_, last = column(run, "eval_loss")

    def is_as_validated():
        verdict = as_json(capsys, "eval", run)
        return [verdict["base"]["loss"], verdict["loss"]] == pytest.approx([first, last], abs=1e-4)

    assert is_as_validated()
    load = loader.load
    monkeypatch.setattr(loader, "load", lambda model, *rest: load(replace(model, bits=16), *rest))
    assert not is_as_validated()


def test_a_fully_tuned_bf16_run_is_measured_as_it_was_validated(
    fast_at_bf16, many, run_config, bf16_model, tmp_path, capsys
):
    changes = {"model": str(bf16_model), "tuning.kind": "full", "training.precision": "auto"}
    run = train(run_config, tmp_path / "run", SMALL | many | changes)
    assert as_json(capsys, "eval", run)["loss"] == pytest.approx(column(run, "eval_loss")[-1], abs=3e-4)


def test_a_dropped_adapter_gets_no_praise(method, many, run_config, tmp_path, capsys):
    run = train(run_config, tmp_path / "run", method | many)
    assert as_json(capsys, "eval", run)["outcome"] == "improved"
    for folder in (run / "final", run / "checkpoints" / "step-4"):
        path = folder / "adapter_model.safetensors"
        save_file({name: tensor * 0 for name, tensor in load(path.read_bytes()).items()}, path)
    code, said = whetstone(capsys, "eval", run)
    assert code == 2 and "adapter_model.safetensors is damaged" in said
    (run / "final" / "checksums.json").unlink()  # Even if nothing shows that the file has changed:
    verdict = as_json(capsys, "eval", run)
    assert (verdict["outcome"], gain(verdict)) == ("unchanged", pytest.approx(0, abs=3e-3))


def test_a_swapped_base_is_refused_everywhere(method, run_config, tmp_path, capsys):
    base = tiny.save(tmp_path / "base")
    run = train(run_config, tmp_path / "run", method | {"model": str(base)})
    weights = load((base / "model.safetensors").read_bytes())  # Windows rewrites no mapped file.
    weights["model.layers.1.mlp.up_proj.weight"][7, 7] += 1  # One number is enough.
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    for command in (
        ["eval", run],
        ["eval", run, "--data", tmp_path / "questions.jsonl"],
        ["chat", run, "--prompt", "Hi"],
        ["prune", run, "--method", "magnitude", "--out", tmp_path / "out"],
        ["merge", run, run, "--method", "linear", "--out", tmp_path / "out"],
    ):
        code, said = whetstone(capsys, *command)
        assert code == 2 and "have changed" in said, command


def test_chat_in_bf16_keeps_a_small_update(fast_at_bf16, run_config, bf16_model, tmp_path):
    run = train(
        run_config, tmp_path / "run", SMALL | {"model": str(bf16_model), "training.precision": "auto"}
    )
    ids = torch.randint(3, 320, (16, 64), generator=torch.Generator().manual_seed(0))
    with jobs.Chat(ChatConfig(sources=[str(run)], device="cpu")) as chat:
        used = chat._generators._pool.loaded
    base = AutoModelForCausalLM.from_pretrained(bf16_model, dtype=torch.float32)
    with torch.no_grad():
        before = base(ids).logits
        wanted = PeftModel.from_pretrained(base, run / "final")(ids).logits - before
        found = used[0].float()(ids).logits - before
    assert (found - wanted).norm() < 0.1 * wanted.norm()


def test_pruning_a_run_keeps_its_update_and_scores_only_what_it_held_out(
    method, run_config, bf16_model, tmp_path
):
    changes = method | {"model": str(bf16_model), "training.seed": 7, "training.max_steps": 20}
    run = train(run_config, tmp_path / "run", changes)
    result = jobs.prune(PruneConfig(source=str(run), out=str(tmp_path / "out"), device="cpu", seed=1))
    validated = torch.tensor(column(run, "eval_loss")[-1]).exp().item()
    assert result.perplexity_before == pytest.approx(validated, rel=0.01)
    assert json.loads((tmp_path / "out" / "config.json").read_text(encoding="utf-8"))["dtype"] == "float32"
    assert result.recovery(distill=False).split_seed == 7


def test_a_run_from_a_gpu_gets_its_verdict_on_a_cpu(run_config, tmp_path, capsys):
    run = train(run_config, tmp_path / "run")
    settings = run / "run.toml"
    settings.write_text(
        settings.read_text(encoding="utf-8").replace('device = "cpu"', 'device = "cuda:7"'), encoding="utf-8"
    )
    assert as_json(capsys, "eval", run)["loss"] == pytest.approx(column(run, "eval_loss")[-1], rel=1e-2)


@pytest.mark.parametrize("command", ["prune", "merge"])
def test_weights_that_are_not_numbers_are_refused(command, tiny_model, tmp_path, capsys):
    broken = tiny.save(tmp_path / "broken")
    weights = load((broken / "model.safetensors").read_bytes())
    weights["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    save_file(weights, broken / "model.safetensors", {"format": "pt"})
    arguments = (
        [broken, "--method", "wanda"] if command == "prune" else [tiny_model, broken, "--method", "linear"]
    )
    code, said = whetstone(capsys, command, *arguments, "--out", tmp_path / "out")
    assert code == 2 and "down_proj.weight" in said and "not numbers" in said
    assert not (tmp_path / "out").exists()


def test_a_token_without_an_embedding_is_refused_in_chat(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(base := tiny.save(tmp_path / "base"))
    with (
        jobs.Chat(ChatConfig(sources=[str(base)], device="cpu")) as chat,
        pytest.raises(StudioError, match="<image>"),
    ):
        chat.reply([{"role": "user", "content": "What is <image>?"}])
