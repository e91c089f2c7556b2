"""What is refused from config.json alone, and that nothing large is fetched first."""

import json
import shutil

import pytest

from studio import jobs
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import hub, support
from studio.models.lookup import resolve

MLX = {"group_size": 64, "bits": 4}
REFUSED = {
    "AWQ": {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}},
    "GPTQ": {"text_config": {"quantization_config": {"quant_method": "gptq", "bits": 4}}},
    "MLX": {"quantization": MLX, "quantization_config": {"quant_method": "mxfp4"}},
    "compressed-tensors": {"quantization_config": {"quant_method": "compressed-tensors"}},
    "Gemma 3n": {"model_type": "gemma3n"},
}


@pytest.fixture(params=REFUSED)
def refused(request, tiny_model, tmp_path):
    """Its name in the message, and a folder with all but its weights."""
    folder = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text(encoding="utf-8")) | REFUSED[request.param]
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return request.param, folder


@pytest.mark.parametrize("job", [jobs.plan, jobs.train])
def test_a_job_says_what_to_choose_instead(refused, run_config, job):
    label, folder = refused
    with pytest.raises(StudioError, match=label) as raised:
        job(run_config({"model": str(folder)}))
    assert raised.value.remedy.startswith("Choose")
    assert raised.value.field == "model"


def test_its_weights_are_never_asked_for(refused, monkeypatch):
    label, folder = refused
    asked = []
    monkeypatch.setattr(hub, "fetch", lambda *_, weights: asked.append(weights) or folder)
    with pytest.raises(StudioError, match=label):
        resolve("someone/model", Monitor())
    assert asked == [False]


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        (None, 16),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, 4),
        ({"load_in_8bit": True}, 8),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8),
        ({"quant_method": "mxfp4"}, 4),
    ],
)
def test_readable_forms_pass(settings, bits):
    config = {"model_type": "qwen3", "quantization_config": settings}
    assert support.obstacle(config) is None
    assert support.stored_bits(config) == bits
