"""Every way of running a model gives the loss and gradients of a plain padded step."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from studio.engine import compat
from studio.engine.forward import attention, batches, logprobs
from studio.engine.forward.network import Network
from studio.models.families import family_of
from tests import tiny
from tests.engine import plain


def assert_matches(model, network, rows):
    expected_loss = plain.loss(model, rows)
    expected = plain.gradients(model, expected_loss)
    loss = -network.logprobs(network.collate([(row,) for row in rows])).mean()
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    torch.testing.assert_close(plain.gradients(model, loss), expected, rtol=1e-3, atol=1e-5)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(logprobs, "chunk_rows", lambda *_, **__: 16)


@pytest.mark.parametrize("kind", ["lora", "dora", "full"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_packed_step_equals_padded_step(family, kind):
    model = plain.tuned(family, kind)
    network = Network(model, torch.float32)
    assert network.describe().startswith("examples packed without padding")
    assert network.fused == (kind == "lora" and family_of(family).fusable)
    for shared in (0, 11):
        assert_matches(model, network, plain.sequences(shared=shared))


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("name", plain.TODAY)
def test_todays_families_take_packed_rows(name, kind):
    model = plain.adapted(name, kind)
    network = Network(model, torch.float32)
    assert network.refusals == []
    assert network.packed
    assert network.fused == (kind == "lora" and name in plain.FUSED_TODAY)
    assert_matches(model, network, plain.sequences((23, 135, 3, 66)))
    network.set_checkpointing(True)
    assert_matches(model, network, plain.sequences((23, 5, 40), shared=70))


@pytest.mark.parametrize("name", plain.TODAY)
def test_todays_families_pass_the_trial_in_bf16(name):
    network = Network(plain.frozen_in(plain.adapted(name), torch.bfloat16), torch.bfloat16)
    assert network.refusals == []
    assert network.fused == (name in plain.FUSED_TODAY)


@pytest.mark.parametrize("fused", [True, False])
def test_a_pass_that_shares_keys_is_freed_without_its_backward_pass(fused):
    network = Network(plain.adapted("gemma4-e"), torch.float32, fused=fused)
    network.set_checkpointing(True)
    inputs = []
    network.model.get_decoder().layers[1].register_forward_pre_hook(
        lambda _, args, kwargs: inputs.append(weakref.ref(kwargs["shared_kv_states"])), with_kwargs=True
    )
    network.hidden(network.collate([(row,) for row in plain.sequences()]))
    gc.collect()
    assert [one() for one in inputs] == [None]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gemma3_text", "gpt2"])
def test_gradient_checkpointing_keeps_less_and_changes_no_gradient(family, fused):
    model = plain.tuned(family)
    network = Network(model, torch.float32, fused=fused)
    rows = plain.sequences(shared=4)
    batch = network.collate([(row,) for row in rows])
    expected = plain.gradients(model, model(**plain.padded(rows)).loss)
    kept = []
    for on in (False, True, False):
        network.set_checkpointing(on)
        with plain.saved_activations(model) as storages:
            loss = -network.logprobs(batch).mean()
        kept.append(sum(storages.values()))
        assert plain.distance(plain.gradients(model, loss), expected) < 1e-4
    assert kept[1] < kept[0] / 3
    assert kept[2] == kept[0]


def test_a_second_network_leaves_checkpointing_on():
    model = plain.tuned(kind="full")
    network = Network(model, torch.float32)
    network.set_checkpointing(True)

    def kept():
        with plain.saved_activations(model) as storages:
            network.hidden(network.collate([(row,) for row in plain.sequences()]))
        return sum(storages.values())

    before = kept()
    assert Network(model, torch.float32).packed
    assert kept() == before


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["down_proj"], ["up_proj", "lm_head"]])
def test_fused_layers_with_some_adapters(targets):
    model = plain.tuned("qwen2", targets=targets)
    network = Network(model, torch.float32)
    assert network.fused
    assert_matches(model, network, plain.sequences())


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.25}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    ],
)
def test_scaled_logits_and_partial_windows(family, overrides):
    model = plain.tuned(family, **overrides)
    network = Network(model, torch.float32)
    assert network.packed
    assert_matches(model, network, plain.sequences())


@pytest.mark.parametrize(("family", "overrides"), [("mamba", {"state_size": 4}), ("bloom", {})])
def test_models_that_would_leak_get_padded_batches(family, overrides):
    model = plain.tuned(family, "full", **overrides)
    network = Network(model, torch.float32)
    assert not network.packed
    assert_matches(model, network, plain.sequences())


def test_an_unknown_change_to_the_logits_is_kept():
    model = plain.tuned(kind="full")

    def halve(_, __, out):
        out.logits = out.logits / 2

    model.register_forward_hook(halve)
    network, rows = Network(model, torch.float32), plain.sequences()
    assert (
        network.refusals[-1]
        == "Chunked logits are not used: their logits differ from the model's own by 100%."
    )
    inputs = plain.padded(rows)
    expected = torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].mT, inputs["labels"][:, 1:])
    assert -network.logprobs(network.collate([(row,) for row in rows])).mean().item() == pytest.approx(
        expected.item()
    )


@pytest.mark.parametrize(
    ("hip", "shared", "window", "flash"),
    [(None, 9, 4, True), ("7.1", 0, 4, True), ("7.1", 9, None, True), ("7.1", 9, 4, False)],
)
def test_rocm_gets_no_flash_attention_for_a_window_over_a_shared_start(
    hip, shared, window, flash, monkeypatch
):
    batch = batches.collate(
        [(row,) for row in plain.sequences(shared=shared)], torch.device("cpu"), packed=True
    )
    q, k, v = torch.randn(3, batch.ids.numel(), 2, 8)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(attention, "uses_flash", lambda *_: True)
    monkeypatch.setattr(compat, "flash_attention", lambda q, *_: (q, None))
    assert (attention.attend(q, k, v, batch.packing, None, window) is q) == flash


def test_a_shared_prompt_is_computed_once():
    chosen, rejected = plain.sequences((5, 7), shared=20)
    batch = batches.collate([(chosen, rejected)], torch.device("cpu"), packed=True)
    assert batch.ids.shape == (1, 20 + 4 + 6)  # A sequence's last token predicts nothing.
    assert batch.tokens == 25 + 27


def test_identical_and_nested_sequences_share_rightly():
    model = plain.tuned()
    [row] = plain.sequences((20,))
    prefix = type(row)(row.ids[:12], row.trained[:12])
    assert_matches(model, Network(model, torch.float32), [row, row, prefix, row])


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 300), max_size=40), st.integers(1, 1000), st.booleans())
def test_groups_hold_each_example_once_within_the_limit(lengths, limit, padded):
    groups = batches.group(lengths, limit, padded=padded)
    assert sorted(i for members in groups for i in members) == list(range(len(lengths)))
    for members in groups:
        sizes = [lengths[i] for i in members]
        assert len(members) == 1 or (max(sizes) * len(sizes) if padded else sum(sizes)) <= limit
