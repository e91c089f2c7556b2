"""Release f3de32d trained multimodal checkpoints as text-only classes. Its runs go on in the published class."""

import json

import pytest
import torch
import transformers
from peft import PeftModel
from pytest import approx
from transformers import AutoModelForImageTextToText

from tests import tiny
from tests.release.stored import MULTIMODAL, MULTIMODAL_RESULTS
from tests.release.support import column, load, logprobs, read_json, whetstone, whetstone_json

RUNS = {
    name: run
    for name, run in read_json(MULTIMODAL_RESULTS).items()
    if run["base"] != "qwen4" or "qwen4" in transformers.CONFIG_MAPPING
}
ADAPTERS = [name for name in RUNS if not name.endswith("full")]


@pytest.fixture
def project(unpack):
    """The runs were made with transformers 5.27, which reads Qwen3.5's tokenizer as this class unasked."""
    project = unpack(archive=MULTIMODAL).project
    for path in project.glob("qwen3.5*/tokenizer_config.json"):
        path.write_text(
            json.dumps(read_json(path) | {"tokenizer_class": "Qwen3_5Tokenizer"}), encoding="utf-8"
        )
    return project


def whole(folder, adapter=None):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def export(source, out, *flags):
    assert whetstone_json("export", source, "--out", out, "--device", "cpu", *flags)["verdict"] != "failed"
    return out


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_losses_of_an_unbroken_one(project, name):
    run = project / "runs" / name
    before = column(run, "elapsed_s")[:2]
    whetstone("resume", run)

    for key, values in RUNS[name]["unbroken"].items():
        assert column(run, key) == approx(values, rel=5e-3 if "qlora" in name else 1e-4), key
    assert column(run, "elapsed_s")[:2] == before  # Starting again would give other times.
    base = project / RUNS[name]["base"]
    result = whole(base, run / "final") if name in ADAPTERS else whole(run / "final")
    assert logprobs(result) != approx(logprobs(whole(base)), abs=0.05)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_exported_for_the_published_class(project, tmp_path, name):
    run = project / "runs" / name
    adapter = export(run, tmp_path / "adapter", "--format", "adapter")
    assert logprobs(whole(project / RUNS[name]["base"], adapter)) == approx(RUNS[name]["logprobs"], abs=1e-4)

    merged = export(run, tmp_path / "merged", "--format", "safetensors", "--base-bits", 16)
    assert logprobs(whole(merged)) == approx(RUNS[name]["logprobs"], abs=1e-4)


def test_a_fully_tuned_checkpoint_is_exported_as_the_text_model_that_it_is(project, tmp_path):
    merged = export(project / "runs/qwen3.5-full", tmp_path / "merged", "--format", "safetensors")
    assert logprobs(load(merged)) == approx(RUNS["qwen3.5-full"]["logprobs"], abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_an_adapter_is_the_start_of_a_new_run(project, run_config, name):
    from studio import jobs

    data = tiny.write_jsonl(project / "more.jsonl", tiny.questions(8))
    still = {"training.learning_rate": 1e-9, "training.max_steps": 1, "data.path": str(data)}
    run = jobs.train(run_config({"model": str(project / "runs" / name), **still})).run_dir
    assert logprobs(whole(project / name, run / "final")) == approx(RUNS[name]["logprobs"], abs=1e-4)
