"""Two adapters on one mixture of experts answer side by side as each does alone."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import ParamWrapper

from studio.config import TuningConfig
from studio.engine.hardware import CPU
from studio.engine.model import loader
from studio.engine.model.pool import ModelPool
from studio.engine.model.trainable import lora_targets
from studio.events import Monitor
from studio.models.lookup import resolve
from tests import today
from tests.loading import loaded
from tests.models import whole

IDS = torch.arange(10, 22)[None]
ATTENTION = {"targets": ["q_proj"]}


def adapter(family, base, folder, **settings):
    tuning = TuningConfig(**{"rank": 4, **settings})
    model = whole.published(family, base)
    config = LoraConfig(r=tuning.rank, init_lora_weights=False, **lora_targets(model, tuning))
    get_peft_model(model, config).save_pretrained(folder)
    return resolve(str(folder), Monitor())


@pytest.mark.parametrize(
    ("family", "bits", "first", "second", "shared"),
    [
        ("qwen3-moe", 16, {}, {}, True),
        ("qwen3-moe", 4, {}, {"rank": 8}, True),
        ("gpt-oss", 16, {}, {"rank": 8}, True),
        ("qwen3-moe", 16, {}, ATTENTION, True),
        ("qwen3-moe", 16, ATTENTION, {}, True),
        ("qwen3-moe", 16, {}, {"targets": ["down_proj", "router"]}, False),
    ],
)
@torch.no_grad()
def test_each_of_two_adapters_gives_its_own_answers(tmp_path, family, bits, first, second, shared):
    base = today.save(tmp_path / "base", family)
    models = [
        replace(adapter(family, base, tmp_path / name, **settings), bits=bits)
        for name, settings in (("first", first), ("second", second))
    ]
    alone = [loader.load(model, CPU, torch.float32, Monitor())(IDS).logits for model in models]
    assert not torch.allclose(*alone, atol=0.01)
    pool = ModelPool(models, CPU, Monitor())
    assert (pool.loaded[0] is pool.loaded[1]) == shared
    for side in (0, 1, 0):
        with pool.using(side) as model:
            torch.testing.assert_close(model(IDS).logits, alone[side], atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("error:.*_pattern keys")
def test_experts_get_their_rank_and_scaling_without_a_warning(run_config, tmp_path):
    """peft 0.21 says that it has ignored the patterns that set them."""
    base = today.save(tmp_path / "base", "qwen3-moe")
    run = whole.train(run_config, base, {"tuning.rank": 8, "tuning.alpha": 24})
    stacks = [layer for layer in loaded(run, merge=False).modules() if isinstance(layer, ParamWrapper)]
    assert {(layer.r["default"], layer.scaling["default"]) for layer in stacks} == {(4, 3)}
