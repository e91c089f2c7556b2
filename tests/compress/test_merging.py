import math

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils import merge_utils
from safetensors.torch import load, load_file, save_file
from transformers import AutoModelForCausalLM

from studio import jobs
from studio.cli.main import main
from studio.config.compress import MergeConfig
from studio.engine.compress import merging, weights
from studio.errors import StudioError
from tests import tiny


def adapter(base, folder, seed, **options):
    """Saves a random adapter, and returns the weights that PEFT merges it into."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base)
    conv = model.config.model_type == "gpt2"
    options = {"r": 4, "target_modules": "all-linear", "fan_in_fan_out": conv} | options
    model = get_peft_model(model, LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
        .merge_and_unload()
        .state_dict()
    )


def merged(tmp_path, *sources, out="out", **settings):
    result = jobs.merge(MergeConfig(sources=list(map(str, sources)), out=str(tmp_path / out), **settings))
    return AutoModelForCausalLM.from_pretrained(result.path).state_dict()


def test_slerp_follows_the_arc_and_is_linear_when_parallel():
    x, y = torch.tensor([1.0, 0]), torch.tensor([0.0, 1])
    assert merging.slerp(x, y, 1 / 3).tolist() == pytest.approx([math.sqrt(3) / 2, 0.5])
    assert merging.slerp(x, 3 * x, 0.5).tolist() == [2, 0]
    assert merging.slerp(x, 0 * x, 0.5).tolist() == [0.5, 0]


def test_ties_elects_by_summed_magnitude_not_by_count():
    changes = [torch.tensor(values) for values in ([1.0, 2, 0.1], [1.0, 4, 0.1], [-5.0, 0.1, 3])]
    assert merging.ties(changes, [1, 1, 1], 2 / 3).tolist() == [-5, 3, 3]


def test_ties_agrees_with_peft():
    changes = list(torch.randn(3, 10, 20, generator=torch.Generator().manual_seed(0)))
    assert torch.allclose(
        merging.ties(changes, [1, 1, 1], 0.2), merge_utils.ties(changes, torch.ones(3), 0.2)
    )


def test_dare_drops_and_rescales_each_model_apart():
    result = merging.dare([torch.ones(20_000)] * 2, [1, 1], 0.75, seed=1)
    assert result.unique().tolist() == [0, 2, 4]
    assert (result == 0).float().mean() == pytest.approx(0.75**2, abs=0.01)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "llama",
            {"use_rslora": True, "r": 2, "rank_pattern": {"q_proj": 6}, "alpha_pattern": {"v_proj": 3}},
        ),
        ("llama", {"use_dora": True}),
        ("llama", {"trainable_token_indices": [2], "modules_to_save": ["norm"]}),
        ("gpt2", {"use_dora": True}),
    ],
)
def test_adapters_take_part_as_their_full_change(family, options, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    if family == "gpt2":  # as its own files name them
        path = base / "model.safetensors"
        stored = {name.removeprefix("transformer."): one for name, one in load(path.read_bytes()).items()}
        save_file(stored | {"h.0.attn.bias": torch.ones(4)}, path)
    first, second = adapter(base, tmp_path / "a", 1), adapter(base, tmp_path / "b", 2, **options)
    settings = tmp_path / "b" / "adapter_config.json"  # as training on a 4-bit GPT-2 leaves it
    settings.write_text(
        settings.read_text(encoding="utf-8").replace('"fan_in_fan_out": true', '"fan_in_fan_out": false'),
        encoding="utf-8",
    )
    found = merged(tmp_path, tmp_path / "a", tmp_path / "b", method="linear", weights=[1, 3])
    torch.testing.assert_close(found, {name: 0.25 * first[name] + 0.75 * second[name] for name in first})
    assert not [entry for entry in (tmp_path / "out").iterdir() if entry.is_dir()]


def test_ties_finds_the_base_and_mixes_adapters_with_models(tiny_model, tmp_path):
    first, other = adapter(tiny_model, tmp_path / "a", 1), tiny.save(tmp_path / "b", seed=5)
    base, second = load_file(tiny_model / "model.safetensors"), load_file(other / "model.safetensors")
    assert (
        main(
            [
                "merge",
                str(tmp_path / "a"),
                str(other),
                "--method",
                "TIES",
                "--density",
                "0.25",
                "--out",
                str(tmp_path / "out"),
            ]
        )
        == 0
    )
    for name, found in load_file(tmp_path / "out" / "model.safetensors").items():
        change = merge_utils.ties([first[name] - base[name], second[name] - base[name]], torch.ones(2), 0.25)
        torch.testing.assert_close(found, base[name] + change)


def test_dare_is_repeatable_and_scale_makes_a_sum(tiny_model, tmp_path):
    tuned = [adapter(tiny_model, tmp_path / name, seed) for seed, name in enumerate("ab")]
    sources, name = (tmp_path / "a", tmp_path / "b"), "model.layers.0.mlp.up_proj.weight"
    one, again, other = (
        merged(tmp_path, *sources, out=str(n), method="dare", seed=s)[name] for n, s in enumerate((1, 1, 2))
    )
    assert torch.equal(one, again) and not torch.equal(one, other)
    base = load_file(tiny_model / "model.safetensors")[name]
    torch.testing.assert_close(
        merged(tmp_path, *sources, method="linear", scale=2)[name], tuned[0][name] + tuned[1][name] - base
    )


def test_only_a_shard_is_held_and_a_model_merged_with_itself_is_unchanged(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 100_000)
    found = merged(tmp_path, tiny_model, tiny_model, method="slerp")
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) < 102_000
    torch.testing.assert_close(found, load_file(tiny_model / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (
            {"intermediate_size": 96},
            r"mlp.down_proj.weight has the shape \(64, 128\) in .*, and \(64, 96\) in",
        ),
        (
            {"num_hidden_layers": 3},
            r"other has model.layers.2.input_layernorm.weight of shape \(64,\), and .* lacks it",
        ),
        ({"family": "mistral"}, "a mistral one"),
    ],
)
def test_mismatched_models_are_refused_by_name_and_shape(shape, words, tiny_model, tmp_path):
    with pytest.raises(StudioError, match=words):
        merged(tmp_path, tiny_model, tiny.save(tmp_path / "other", **shape), method="linear")
    assert [path.name for path in tmp_path.iterdir()] == ["other"]


def test_a_base_is_asked_for_when_it_is_unknown_or_ambiguous(tiny_model, tmp_path):
    other = tiny.save(tmp_path / "other", seed=1)
    with pytest.raises(StudioError, match="name none"):
        merged(tmp_path, tiny_model, other, method="ties")
    adapter(tiny_model, tmp_path / "a", 1), adapter(other, tmp_path / "b", 2)
    with pytest.raises(StudioError, match="was tuned from"):
        merged(tmp_path, tmp_path / "a", tmp_path / "b", method="linear")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a", "at least two"),
        ("a b --method linear --density 0.5", "density is for ties"),
        ("a b c --method slerp", "exactly two"),
        ("a b --weights 1,2,3", "one weight for each"),
    ],
)
def test_bad_settings(arguments, words, tmp_path, capsys):
    assert main(["merge", *arguments.split(), "--out", str(tmp_path / "out")]) == 2
    assert words in capsys.readouterr().err
