"""The rule for what gets an adapter, against PEFT and against counts worked out by hand."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model

from studio.config import TuningConfig
from studio.engine.model.trainable import lora_targets
from studio.errors import StudioError
from studio.models import targets
from studio.models.families import NOT_TEXT
from tests import tiny, today

MIXTURES = [name for name in today.FAMILIES if re.search("moe|next|oss|mixtral|flash", name)]
DENSE = [name for name in today.FAMILIES if name not in MIXTURES and name != "nemotron-h"]


def skeleton(name):
    with torch.device("meta"):
        if name not in today.FAMILIES:
            return tiny.model(name)
        return today.published_class(name).from_config(today.config(name))


def trained(model, **settings):
    adapted = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, **settings))
    return {name: weight.shape for name, weight in adapted.named_parameters() if weight.requires_grad}


def ours(name, **tuning):
    model = skeleton(name)
    return trained(model, **lora_targets(model, TuningConfig(**tuning)))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", [*DENSE, "llama", "gpt2"])
def test_without_experts_the_rule_is_pefts_own_for_the_text_model(name):
    towers = NOT_TEXT if name in today.FAMILIES and today.FAMILIES[name].towers else None
    assert ours(name) == trained(skeleton(name), target_modules="all-linear", exclude_modules=towers)


@pytest.mark.parametrize("name", [*MIXTURES, "nemotron-h", "gemma4-e", "mistral-small3"])
def test_the_count_from_a_skeleton_is_what_peft_trains(name):
    model = skeleton(name)
    shapes = {key: tuple(weight.shape) for key, weight in model.named_parameters()}
    config = model.config.to_dict()
    for tuning in ({}, {"targets": ["up_proj", "down_proj"]}):
        counted = sum(target.parameters for target in targets.adapted(shapes, config, TuningConfig(**tuning)))
        assert counted == sum(shape.numel() for shape in ours(name, **tuning).values())


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_share_the_rank_and_keep_the_scaling_and_routers_stay_frozen(name):
    model = skeleton(name)
    stacks = sum(weight.ndim == 3 and "experts" in key for key, weight in model.named_parameters())
    adapted = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, **lora_targets(model, TuningConfig())))
    layers = {key: layer for key, layer in adapted.named_modules() if hasattr(layer, "lora_A")}
    assert [layer.r["default"] for key, layer in layers.items() if ".experts" in key] == [8] * stacks
    assert {layer.r["default"] for key, layer in layers.items() if ".experts" not in key} == {16}
    assert {layer.scaling["default"] for layer in layers.values()} == {2}
    assert not [key for key in layers if re.search(r"router|gate$|vis|mixer\.out_proj", key)]


def test_qwen3_30b_by_hand():
    block = {
        "self_attn.q_proj.weight": (4096, 2048),
        "self_attn.k_proj.weight": (512, 2048),
        "mlp.gate.weight": (128, 2048),
        "mlp.experts.gate_up_proj": (128, 1536, 2048),
        "mlp.experts.down_proj": (128, 2048, 768),
    }
    shapes = {f"model.layers.0.{name}": shape for name, shape in block.items()}

    def count(**tuning):
        found = targets.adapted(shapes, {"num_experts_per_tok": 8}, TuningConfig(**tuning))
        return sum(target.parameters for target in found)

    attention = 6144 + 2560
    experts = 128 * (3584 + 2816)
    assert count() == 16 * attention + 2 * experts
    assert count(rank=4) == 4 * attention + experts
    assert count(kind="dora") == 16 * attention
    assert count(targets=["gate_proj"]) == 2 * 128 * 3584


@pytest.mark.parametrize("name", MIXTURES)
def test_a_router_gets_an_adapter_when_it_is_named(name):
    shapes = ours(name, targets=["router"])
    assert shapes
    assert all(re.search(r"\.(router|gate)\.", key) for key in shapes)
    assert set(shapes.values()) == {(16, 64), (8, 16)}


def test_an_unknown_name_is_refused_with_the_choices_and_so_is_dora_on_a_router():
    with pytest.raises(StudioError, match="no layer named fc1") as caught:
        ours("qwen3-moe", targets=["q_proj", "fc1"])
    assert (
        "down_proj, embed_tokens, gate_up_proj, k_proj, lm_head, o_proj, q_proj, router"
        in caught.value.remedy
    )
    with pytest.raises(StudioError, match="gate names a router"):
        ours("qwen3-moe", kind="dora", targets=["q_proj", "gate"])
