"""The running batch and its cache change no answer: each equals transformers', alone and without a cache."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from studio.engine.generate import batch, cache, rows, sampling
from studio.engine.generate.requests import Request, greedy
from studio.engine.model import experts
from tests import tiny, today
from tests.generate.support import assert_greedy, generator_of, greedily, random_prompts

FALLING_BACK = {"phi4-mini", "qwen4", "qwen4-moe"}
KINDS = pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])


def adapted(family):
    model = today.model(family) if family in today.FAMILIES else tiny.model(family)
    names = [
        name
        for name, _ in model.named_modules()
        if name.endswith(("q_proj", "in_proj_qkv", "c_attn", "o_proj"))
    ]
    names = [name for name in names if "vis" not in name and "audio" not in name]
    config = LoraConfig(r=4, target_modules=names, init_lora_weights=False, fan_in_fan_out=family == "gpt2")
    model = get_peft_model(model, config).requires_grad_(False).eval()
    experts.install(model)
    return model


def only_text(generator):
    """The other ids stand for pictures and sound, which a multimodal class would look for."""
    head = generator.network.model.get_output_embeddings()
    head.register_forward_hook(lambda module, inputs, logits: logits[..., :320])
    return generator


def computed_tokens(generator):
    counts = []
    embeddings = generator.network.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, inputs, output: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize("family", sorted({*tiny.FAMILIES, *today.FAMILIES}))
def test_requests_join_leave_and_share_a_start_in_every_family(family):
    model = adapted(family)
    generator = only_text(generator_of(model, requests=3, pass_tokens=48))
    assert generator._has_cache == (family not in FALLING_BACK)
    prompts = [*random_prompts([3, 70, 1, 9], start=18), [40]]
    requests = [Request(prompt, greedy(3 + 2 * n), logprobs=0) for n, prompt in enumerate(prompts)]
    found = [generation for _, generation in generator.run(requests)]
    assert len(found) == len(prompts)
    assert_greedy(model, found)


@pytest.mark.parametrize(("family", "fault"), [("qwen3", "list_places"), ("qwen3.5", "copy_states")])
def test_a_fault_in_the_cache_is_noticed(family, fault, monkeypatch):
    sound = getattr(cache.Cache, fault)
    faults = {
        "list_places": lambda self, slot, places: sound(self, slot, places.clip(places[1])),
        "copy_states": lambda self, sources, targets: sound(self, [cache.BLANK for _ in sources], targets),
    }
    monkeypatch.setattr(cache.Cache, fault, faults[fault])
    model = adapted(family)
    with pytest.raises(AssertionError):
        assert_greedy(model, greedily(generator_of(model), random_prompts([3, 4], start=18), 4))


@KINDS
def test_a_shared_start_is_computed_once(family):
    generator = generator_of(adapted(family))
    counts = computed_tokens(generator)
    found = greedily(generator, random_prompts([5] * 6, start=40), 1)
    assert sum(counts) == 40 + 6 * 5
    assert [generation.cached_tokens for generation in found] == [0] + [40] * 5


@KINDS
@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_chat_keeps_its_cache_between_turns(family, is_rewritten):
    """A template may write an earlier answer otherwise than the model did, as it does when it drops a thought."""
    model = adapted(family)
    generator = generator_of(model)
    said = []
    for turn in range(5):
        (question,) = random_prompts([20], seed=turn)
        (found,) = greedily(generator, [said + question], 6)
        assert_greedy(model, [found])
        computed = len(found.prompt) - found.cached_tokens
        assert computed <= (26 * 2 if is_rewritten else 21)
        said += question + ([7] * 6 if is_rewritten else found.ids)


@KINDS
def test_with_little_memory_requests_wait_or_start_again_and_nothing_leaks(family, monkeypatch):
    monkeypatch.setattr(batch, "PAGE", 4)
    model = adapted(family)
    held = generator_of(model)._batch._cache
    allowed = 80 * held.places.row_bytes + 6 * held.slots.row_bytes
    generator = generator_of(model, cache_bytes=allowed)
    counts = computed_tokens(generator)
    found = greedily(generator, random_prompts([3] * 6, start=17), 24)
    assert_greedy(model, found)
    assert sum(counts) > sum(len(one.prompt) + len(one.ids) for one in found)
    held = generator._batch._cache
    assert held.bytes <= allowed
    while generator._batch._prefixes.evict():
        pass
    assert (held.places.free, held.slots.free) == (held.places.size - 1, held.slots.size - 2)


def assert_holders_are_counted(running):
    holders = [*running._running, *running._prefixes._by_age.values()]
    cached = running._cache
    places = [[cache.SCRATCH], *(one.places for one in holders)]
    slots = [[cache.SCRATCH, cache.BLANK], [one.slot for one in holders]]
    for pool, held in ((cached.places, places), (cached.slots, slots)):
        counts = np.bincount(np.concatenate(held).astype(int), minlength=pool.size)
        assert np.array_equal(pool._holders, counts)
        assert sorted(pool._free) == np.flatnonzero(counts == 0).tolist()


@pytest.mark.parametrize(("family", "seed"), [("mistral", 0), ("qwen3.5", 1)])
def test_random_joins_cancels_and_shared_starts_in_little_memory(family, seed, monkeypatch):
    monkeypatch.setattr(batch, "PAGE", 3)
    monkeypatch.setattr(batch, "_WORTH_A_STATE", 2)
    monkeypatch.setattr(batch, "_KEPT_TOKENS", 100)
    chance = random.Random(seed)
    model = adapted(family)
    held = generator_of(model)._batch._cache
    allowed = chance.randint(40, 150) * held.places.row_bytes + chance.randint(6, 14) * held.slots.row_bytes
    generator = generator_of(model, requests=5, pass_tokens=chance.randint(7, 30), cache_bytes=allowed)
    found = []
    while len(found) < 30 or generator.busy:
        for _ in range(chance.choice([0, 0, 0, 1, 3]) * (len(found) < 30)):
            earlier = chance.choice([[], *(one.all_ids for one in found[-5:])])
            start = earlier[: chance.choice([chance.randint(1, 40), 40])]
            own = chance.choices(range(3, 320), k=chance.randint(not start, 9))
            found.append(generator.submit(Request(start + own, greedy(chance.randint(1, 12)), logprobs=0)))
        if found and chance.random() < 0.1:
            chance.choice(found[-6:]).cancel()
        generator.step()
        assert_holders_are_counted(generator._batch)
    assert any(one.cached_tokens for one in found)
    assert_greedy(model, [one for one in found if one.ids])


def test_states_leave_memory_for_keys():
    model = adapted("qwen3.5")
    held = generator_of(model)._batch._cache
    generator = generator_of(model, cache_bytes=12 * (held.slots.row_bytes + 10 * held.places.row_bytes))
    found = [generator.submit(Request(prompt, greedy(6))) for prompt in random_prompts([4] * 64)]
    generator.step()
    assert sum(bool(one.ids) for one in found) >= 5


def test_an_answer_goes_on_while_short_requests_keep_coming():
    generator = generator_of(adapted("qwen3"), pass_tokens=8)
    first = generator.submit(Request([5], greedy(6)))
    for prompt in random_prompts([8] * 12):
        generator.submit(Request(prompt, greedy(1)))
    for _ in range(8):
        generator.step()
    assert first.answer and generator.busy


def test_the_cache_goes_with_its_generator_and_waits_for_no_collection():
    generator = generator_of(adapted("qwen3.5"))
    cached = weakref.ref(generator._batch._cache)
    gc.disable()
    try:
        greedily(generator, random_prompts([3, 4], start=18), 3)
        del generator
        assert cached() is None
    finally:
        gc.enable()


@KINDS
def test_a_request_joins_those_that_run_and_a_cancelled_one_frees_its_place(family):
    model = adapted(family)
    generator = generator_of(model, requests=2)
    requests = [Request(prompt, greedy(12), logprobs=0) for prompt in random_prompts([4, 9, 6, 5])]
    first = generator.submit(requests[0])
    generator.step()
    leaving, waiting, unstarted = map(generator.submit, requests[1:])
    generator.step()
    assert leaving.ids and not waiting.ids
    leaving.cancel()
    unstarted.cancel()
    assert generator.step() == [leaving, unstarted]
    assert leaving.answer.ending == "cut" and waiting.ids and not first.answer
    while generator.busy:
        generator.step()
    assert_greedy(model, [first, waiting])


def test_after_a_failed_step_it_starts_afresh(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    model = adapted("qwen3")
    generator = generator_of(model)
    prompts = random_prompts([9, 4])
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(sampling, "extend", fail)
        greedily(generator, prompts, 4)
    assert not generator.busy
    assert_greedy(model, greedily(generator, prompts, 4))


def test_layers_that_share_their_keys_store_them_once():
    assert len(generator_of(adapted("gemma4-e"))._batch._cache.places.tensors) == 2 * 2


def test_large_scores_keep_their_differences_in_bf16():
    q, k = (
        30 + torch.randn(2, 3, count, 64, generator=torch.Generator().manual_seed(count)) for count in (4, 48)
    )
    q, k = q.bfloat16(), k.bfloat16()
    exact = q.double() @ k.double().mT
    assert (rows._scores(q, k) - exact).abs().max() < 1 < 50 < (q @ k.mT - exact).abs().max()
