"""Pruning, merging and constraints on today's families, in the layouts that their makers publish."""

import copy
import json

import pytest
import torch
import transformers

from studio import jobs
from studio.config.compress import PruneConfig
from studio.engine.compress import depth
from studio.engine.model import loader, published
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.lookup import resolve
from tests import tiny, today
from tests.export.support import export
from tests.models import whole

IDS = torch.arange(3, 20)[None]


def prune(base, out, **settings):
    options = {"device": "cpu", "calibration_tokens": 32, "max_length": 32} | settings
    return jobs.prune(PruneConfig(source=str(base), out=str(out), **options))


def twice_as_deep(family):
    """Overrides that repeat the family's order of blocks."""
    text = today.FAMILIES[family].text
    keys = ("layer_types", "no_rope_layers", "hybrid_override_pattern")
    count = text.get("num_hidden_layers", 2)
    return {key: 2 * text[key] for key in keys if key in text} | {"num_hidden_layers": count and 2 * count}


def test_added_tokens_reach_a_config_that_holds_infinity(run_config, tmp_path):
    base = today.save(tmp_path / "base", "granite4-h")
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens([f"<x{number}>" for number in range(200)])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    changes = {"tuning.kind": "full", "tokenizer": str(tmp_path / "tokenizer"), "training.max_steps": 1}
    run = whole.train(run_config, base, changes)
    assert whole.published("granite4-h", run / "final").config.vocab_size >= len(tokenizer) > today.VOCABULARY


def test_granite_keeps_its_words_when_its_config_leaves_the_limit_out(tmp_path):
    base = today.save(tmp_path / "base", "granite4-h")
    config = whole.config(base) | {"layer_types": ["mamba", "attention"]}
    del config["time_step_limit"]
    (base / "config.json").write_text(json.dumps(config))
    export(base, tmp_path / "out", "safetensors", check=False)
    assert whole.config(tmp_path / "out") == config


def test_a_config_that_is_not_understood_is_left_as_written(tiny_model, tmp_path):
    config = whole.config(tiny_model) | {"vocab_size": "many"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    published.complete(tmp_path, resolve(str(tiny_model), Monitor()))
    assert whole.config(tmp_path) == config


@pytest.mark.parametrize("family", [name for name in today.FAMILIES if name != "gemma4-e"])
def test_a_model_pruned_in_depth_reloads_as_it_computed(family, tmp_path):
    if today.FAMILIES[family].model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers does not have it")
    model = today.model(family, **twice_as_deep(family))
    model.save_pretrained(tmp_path / "base")
    depth.prune_depth(model, depth.blocks_to_keep(model, 0.5), list(IDS), Monitor())
    model.save_pretrained(tmp_path / "out")
    published.complete(tmp_path / "out", resolve(str(tmp_path / "base"), Monitor()))
    reloaded = whole.published(family, tmp_path / "out", attn_implementation="eager")
    with torch.no_grad():
        torch.testing.assert_close(reloaded(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)


def test_nemotrons_own_pattern_loses_the_dropped_blocks(tmp_path):
    base = today.save(tmp_path / "base", "nemotron-h")
    config = whole.config(base) | {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4}
    del config["layers_block_type"]
    (base / "config.json").write_text(json.dumps(config))
    out = prune(base, tmp_path / "out", method="depth", sparsity=0.25).path
    assert whole.config(out) == config | {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3}
    assert whole.chat(out) == whole.greedy(whole.published("nemotron-h", out))


@pytest.mark.parametrize(
    ("family", "said"), [("gemma4-e", "none can be dropped"), ("gemma4-dense", "share of 0.5, which keeps 2")]
)
def test_a_depth_that_cannot_be_is_refused_before_loading(family, said, tmp_path, monkeypatch):
    base = today.save(tmp_path / "base", family, **twice_as_deep(family))
    monkeypatch.delattr(loader, "load_base")
    with pytest.raises(StudioError) as refusal:
        prune(base, tmp_path / "out", method="depth", sparsity=0.25)
    assert said in f"{refusal.value} {refusal.value.remedy}"
