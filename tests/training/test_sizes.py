"""The planner's counts, from config.json alone, against the model that the engine loads and trains."""

import shutil

import bitsandbytes as bnb
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from studio import jobs
from studio.config import RunConfig, TuningConfig
from studio.engine.model import loader, sizing, trainable
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import catalog
from studio.models.lookup import resolve
from studio.planning import memory
from tests import tiny, today

CPU = torch.device("cpu")
CONFIG = RunConfig.parse({"model": "m", "data": {"path": "d"}})
EVERY_FAMILY = [*today.FAMILIES, *(name for name in tiny.FAMILIES if name not in today.FAMILIES)]
SUGGESTED = {listing.model.name: listing.config for listing in catalog.suggested("example")}
REAL = {name: SUGGESTED[name] for name in ("Qwen/Qwen3.5-4B", "google/gemma-4-E2B-it", "openai/gpt-oss-20b")}
REAL["Qwen3-30B-A3B"] = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}
REAL["Nemotron 3 Nano"] = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": 5 * "MEMEM*E" + "MEMEMEM*EMEMEMEME",
    "hidden_size": 2688,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}


def save(folder, name, **overrides):
    return (today if name in today.FAMILIES else tiny).save(folder, name, **overrides)


def planned(folder, tmp_path):
    """From a copy that has no weights."""
    shutil.copytree(
        folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    return sizing.sizes_of(resolve(str(tmp_path / "bare"), Monitor(), weights=False))


def trained(folder, tuning):
    model = resolve(str(folder), Monitor())
    config = CONFIG.changed({"tuning": tuning})
    encoder = loader.load_encoder(model, 64)
    return trainable.trainable_model(
        config, model, encoder, lambda _: set(), None, CPU, torch.bfloat16, Monitor()
    )


def counts(model):
    """(frozen, quantized, trained) numbers."""
    quantized = 0
    for weight in model.parameters():
        if isinstance(weight, bnb.nn.Params4bit):
            quantized += weight.quant_state.shape.numel()
        elif not weight.is_floating_point():  # 8 bits, or what stands for a packed stack
            quantized += weight.numel()
    floating = [weight for weight in model.parameters() if weight.is_floating_point()]
    frozen = quantized + sum(weight.numel() for weight in floating if not weight.requires_grad)
    return frozen, quantized, sum(weight.numel() for weight in floating if weight.requires_grad)


def expected(sizes, tuning):
    tuning = TuningConfig.parse(tuning)
    quantized = sizes.quantizable_parameters + sizes.packable_parameters if tuning.base_bits < 16 else 0
    count = sizes.trained_parameters(tuning)
    return sizes.parameters - count * (tuning.kind == "full"), quantized, count


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_weights_and_adapters_are_counted_exactly(name, tmp_path):
    folder = save(tmp_path / "model", name)
    tuning = {"base_bits": 4, "rank": 6}
    assert counts(trained(folder, tuning)) == expected(planned(folder, tmp_path), tuning)


@pytest.mark.parametrize(
    ("name", "tuning"),
    [
        ("gpt2", {"kind": "dora"}),
        ("qwen3.5-moe", {"kind": "dora"}),
        ("qwen3.5-moe", {"targets": ["down_proj", "lm_head"]}),
        ("gpt-oss", {"base_bits": 8}),
        ("gemma4-e", {"kind": "full"}),
    ],
)
def test_so_are_other_ways_of_tuning(name, tuning, tmp_path):
    folder = save(tmp_path / "model", name)
    assert counts(trained(folder, tuning)) == expected(planned(folder, tmp_path), tuning)


@pytest.mark.parametrize(
    "name", ["gpt2", "qwen3.5-moe", "gemma4-e", "gemma4-moe", "gpt-oss", "nemotron3-moe"]
)
def test_active_parameters_are_those_that_a_token_is_multiplied_by(name):
    model = (today if name in today.FAMILIES else tiny).model(name)
    model.set_experts_implementation("eager")
    tokens = 5
    model.requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.arange(3, 3 + tokens)[None], use_cache=False)
    flops = counter.get_flop_counts()["Global"]
    products = sum(flops.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    assert sizing.measure(model).active_parameters == products / 2 / tokens


@pytest.mark.parametrize("listing", catalog.suggested("example"), ids=lambda listing: listing.model.name)
def test_a_real_shape_has_its_published_count(listing):
    assert sizing.sizes_of_config(listing.config).parameters == listing.model.parameters


@pytest.mark.parametrize("config", REAL.values(), ids=REAL)
def test_at_real_size_the_counts_are_those_of_transformers_and_peft(config):
    sizes = sizing.sizes_of_config(config)
    with torch.device("meta"):
        model = loader.skeleton_of(AutoConfig.for_model(**config), trusted=False)
        frozen = model.num_parameters()
        adapted = get_peft_model(model, LoraConfig(r=16, **trainable.lora_targets(model, TuningConfig())))
    assert sizes.parameters == frozen
    assert sizes.trained_parameters(TuningConfig()) == adapted.get_nb_trainable_parameters()[0]


def test_a_real_mixture_by_hand():
    sizes = sizing.sizes_of_config(REAL["Qwen3-30B-A3B"])
    projections = 2 * 2048 * (4096 + 512)
    expert = 3 * 2048 * 768
    router = 128 * 2048
    norms = 2 * 2048 + 2 * 128
    head = 151_936 * 2048
    assert sizes.parameters == 48 * (projections + 128 * expert + router + norms) + 2 * head + 2048
    assert sizes.active_parameters == 48 * (projections + 8 * expert + router) + head
    adapters = 16 * 2 * (2048 + 4096 + 2048 + 512) + 128 * 2 * (2048 + 1536 + 768 + 2048)
    assert sizes.trained_parameters(TuningConfig()) == 48 * adapters


def test_towers_and_large_lookup_tables_take_no_room_on_a_gpu():
    sizes = sizing.sizes_of_config(REAL["google/gemma-4-E2B-it"])
    on_cpu, on_gpu = (memory.frozen_bytes(sizes, 16, 2, kind) for kind in ("cpu", "cuda"))
    assert on_cpu == 2 * sizes.parameters
    assert on_cpu - on_gpu == 2 * (262_144 * 35 * 256 + sizes.count(sizes.towers))


def test_a_continued_adapter_is_planned_with_its_own_rank(run_config):
    first = run_config({"training.max_steps": 1, "evaluation.samples": 0})
    jobs.train(first)
    further = first.changed({"model": first.output_dir, "tuning.rank": 64})
    assert jobs.plan(further).trained_parameters == jobs.plan(first).trained_parameters


def test_sizing_touches_nothing_that_threads_share(monkeypatch):
    changes = []
    configs = [today.config(name) for name in ("qwen3", "qwen3.5-moe", "gemma4-e", "gpt-oss", "granite4-h")]
    for config in configs:
        config.dtype = config.get_text_config().dtype = torch.bfloat16
    monkeypatch.setattr(torch, "set_default_dtype", changes.append)
    state = torch.get_rng_state()
    for config in configs:
        skeleton = loader.skeleton_of(config, trusted=False)
        assert all(weight.is_meta for weight in skeleton.parameters())
    assert not changes and torch.equal(torch.get_rng_state(), state)
    with torch.device("meta"):  # the control
        today.published_class("qwen3").from_config(configs[0])
    assert changes


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "acme", "auto_map": {"AutoConfig": "code.Config"}}, "code of its own"),
        ({"model_type": "acme"}, "does not know acme models"),
        ({"model_type": ["llama"]}, "does not know"),
        ({"model_type": "vit"}, "writes text"),
        ({"model_type": "llama", "hidden_size": "wide"}, "writes text"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "more blocks"),
    ],
)
def test_a_config_that_gives_no_language_model_is_refused(config, reason):
    with pytest.raises(StudioError, match=reason):
        sizing.sizes_of_config(config)
