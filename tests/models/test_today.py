"""Each of today's families trains, chats and exports as the class that its makers publish."""

import re
import shutil

import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import save_file

from studio import jobs
from studio.config.compress import MergeConfig, PruneConfig
from studio.errors import StudioError
from studio.events import Log, Monitor
from studio.models.families import NOT_TEXT
from tests import tiny, today
from tests.export.support import export
from tests.loading import loaded
from tests.models import whole
from tests.training.runs import column


def without_dtypes(config):
    return {
        key: without_dtypes(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "dtype"
    }


def assert_stays_whole(base, made):
    """The same config, tensors and processor, and the same towers."""
    assert without_dtypes(whole.config(made)) == without_dtypes(whole.config(base))
    before = whole.tensors(base)
    after = whole.tensors(made)
    assert after.keys() == before.keys()
    for name in filter(re.compile(NOT_TEXT).fullmatch, before):
        assert after[name].float().equal(before[name].float()), name
    for path in base.glob("preprocessor_config.json"):
        assert (made / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("family", today.FAMILIES)
def test_a_family_trains_chats_and_exports(family, run_config, tmp_path):
    if today.FAMILIES[family].model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers does not have it")
    base = today.save(tmp_path / "base", family)
    run = whole.train(run_config, base)
    untrained = whole.loss(whole.published(family, base))
    assert column(run)[0] == approx(untrained, abs=2e-4)

    export(run, tmp_path / "adapter", "adapter", check=False)
    adapted = whole.published(family, base, tmp_path / "adapter")
    trained = whole.loss(adapted)
    assert trained < column(run)[1] < untrained
    assert whole.chat(run) == whole.greedy(adapted)

    assert export(run, tmp_path / "merged", "safetensors").verdict == "passed"
    assert whole.loss(whole.published(family, tmp_path / "merged")) == approx(trained, abs=2e-4)
    assert_stays_whole(base, tmp_path / "merged")


def test_granite_keeps_its_own_words_for_its_layers(tmp_path):
    """transformers would write linear_attention and full_attention, which other programs do not know."""
    base = today.save(tmp_path / "base", "granite4-h")
    whole.change_config(base, layer_types=["mamba", "attention"])
    export(base, tmp_path / "merged", "safetensors", check=False)
    assert whole.config(tmp_path / "merged") == whole.config(base)


@pytest.fixture
def qwen(tmp_path):
    """With a head that predicts further tokens, as published. transformers has no layers for it."""
    base = today.save(tmp_path / "base", "qwen3.5")
    tensors = whole.tensors(base) | {"mtp.fc.weight": torch.randn(64, 128).bfloat16()}
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    return base


def test_a_fully_tuned_model_stays_whole(qwen, run_config, tmp_path):
    run = whole.train(run_config, qwen, {"tuning.kind": "full", "training.weight_decay": 0.5})
    assert_stays_whole(qwen, run / "final")
    export(run, tmp_path / "merged", "safetensors", check=False)
    assert_stays_whole(qwen, tmp_path / "merged")
    assert whole.loss(whole.published("qwen3.5", tmp_path / "merged")) < column(run)[1]


def test_the_code_on_an_adapters_card_loads_the_trained_model(qwen, run_config, tmp_path, monkeypatch):
    run = whole.train(run_config, qwen)
    export(run, tmp_path / "adapter", "adapter", check=False)
    card = (tmp_path / "adapter/README.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path / "adapter")
    names = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    assert whole.loss(names["model"]) < column(run)[1]


def test_a_merge_of_models_stays_whole(qwen, run_config, tmp_path):
    run = whole.train(run_config, qwen)
    jobs.merge(MergeConfig(sources=[str(run), str(qwen)], method="linear", out=str(tmp_path / "out")))
    assert_stays_whole(qwen, tmp_path / "out")
    assert whole.loss(whole.published("qwen3.5", tmp_path / "out")) < column(run)[0]


def test_a_pruned_model_stays_whole(tmp_path):
    base = today.save(tmp_path / "base", "ministral3")
    jobs.prune(PruneConfig(source=str(base), method="magnitude", device="cpu", out=str(tmp_path / "out")))
    assert_stays_whole(base, tmp_path / "out")


def test_added_tokens_have_the_same_per_layer_embeddings_each_time():
    from studio.engine.model import embeddings

    model = today.model("gemma4-e")
    embeddings.make_room(model, today.VOCABULARY)
    table = model.get_decoder().embed_tokens_per_layer.weight
    torch.testing.assert_close(table[-1], table[: today.VOCABULARY].mean(0))


def test_an_adapter_whose_weights_would_land_nowhere_is_refused(run_config, tmp_path, tiny_model):
    run = whole.train(run_config, shutil.copytree(tiny_model, tmp_path / "base"))
    adapter = tmp_path / "adapter"
    export(run, adapter, "adapter", check=False)
    elsewhere = {name.replace(".layers.", ".blocks."): one for name, one in whole.tensors(adapter).items()}
    save_file(elsewhere, adapter / "adapter_model.safetensors")
    with pytest.raises(StudioError, match="no place in the model"):
        loaded(adapter)


@pytest.mark.parametrize(
    ("kind", "stop", "said"), [("lora", 2, None), ("dora", 2, "DoRA"), ("lora", 0, "trained tokens")]
)
def test_the_export_says_what_vllm_cannot_load(kind, stop, said, run_config, tmp_path):
    """A model that does not stop at the end of a turn has that token trained."""
    base = tiny.save(tmp_path / "base")
    transformers.GenerationConfig(eos_token_id=stop).save_pretrained(base)
    run = whole.train(run_config, base, {"tuning.kind": kind})
    events = []
    export(run, tmp_path / "adapter", "adapter", Monitor(events.append), check=False)
    warnings = [event.text for event in events if isinstance(event, Log) and "vLLM" in event.text]
    assert [said in text for text in warnings] == ([True] if said else [])
