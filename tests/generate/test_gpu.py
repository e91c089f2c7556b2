"""Triton's kernels and CUDA graphs give the answers of transformers."""

import pytest
import torch

from studio import jobs
from studio.engine.forward import attention
from studio.engine.forward.kernels import Ops
from studio.engine.generate import batch, passes
from studio.engine.generate.cache import Cache
from studio.engine.generate.rows import Part, PromptRow, StepRow
from studio.engine.model import placement
from studio.events import Log, Monitor, Samples, Step
from studio.models import support
from tests.generate.support import assert_greedy, generator_of, greedily, own_logprobs, random_prompts
from tests.generate.test_batch import adapted, only_text

pytestmark = pytest.mark.gpu
DENSE = ["llama", "gemma2", "ministral3", "qwen3.5", "gemma4-e", "lfm2", "granite4-h"]
MIXTURES = ["qwen3-moe", "qwen3.5-moe", "gpt-oss", "gemma4-moe"]


def graphs_of(generator):
    return generator._batch._passes._graphs


@pytest.mark.parametrize("triton", [True, False], ids=["triton", "torch"])
@pytest.mark.parametrize("family", DENSE + MIXTURES)
def test_greedy_answers_equal_transformers_in_fp32(family, triton, monkeypatch):
    monkeypatch.setattr(batch, "PAGE", 4)
    if not triton:
        monkeypatch.setattr(passes.Passes, "_try_triton", lambda _: None)
    model = adapted(family).cuda()
    generator = only_text(generator_of(model, requests=3, pass_tokens=200))
    assert_greedy(model, greedily(generator, [*random_prompts([3, 260, 1, 9], start=18), [40]], 9), 2e-3)
    assert generator._batch._passes._triton == triton
    assert family in MIXTURES or not graphs_of(generator).refusal


@pytest.mark.parametrize("family", ["llama", "qwen3.5", *MIXTURES])
def test_steps_are_graphs_in_bf16(family):
    model = adapted(family).cuda().bfloat16()
    generator = only_text(generator_of(model, dtype=torch.bfloat16))
    found = greedily(generator, random_prompts([3, 40, 1], start=18), 9)
    assert not graphs_of(generator).refusal and all(graphs_of(generator)._graphs.values())
    expected = [own_logprobs(model, one.prompt, one.ids)[range(len(one.ids)), one.ids] for one in found]
    errors = torch.cat(expected) - torch.tensor([value for one in found for value in one.logprobs])
    assert errors.abs().median() < 0.05


@pytest.mark.parametrize("family", ["llama", "gemma4-e"])
def test_a_table_on_the_host_is_an_input_of_the_graph(family, monkeypatch):
    monkeypatch.setattr(support, "table_stays_on_host", lambda _, is_head, trained: not is_head)
    model = adapted(family).cuda()
    inner = model.get_base_model()
    tables = placement.large_tables(inner)
    for table in tables.values():
        table.cpu()
    placement.connect(inner, torch.device("cuda", 0), streamed=False)
    generator = only_text(generator_of(model))
    assert_greedy(model, greedily(generator, random_prompts([3, 9, 5]), 6), 2e-3)
    assert len(graphs_of(generator)._tables) == len(tables) > 0 and not graphs_of(generator).refusal


def test_samples_leave_a_run_as_it_would_have_been(run_config, tmp_path):
    def train(samples):
        events = []
        changes = {"device": "cuda:0", "output_dir": str(tmp_path / str(samples)), "tuning.dropout": 0.1}
        changes |= {"evaluation.samples": samples, "training.eval_every": 2, "training.max_steps": 6}
        jobs.train(run_config(changes | {"data.validation_split": 0.2}), Monitor(events.append))
        assert any(isinstance(event, Samples) for event in events) == bool(samples)
        assert not any("CUDA graphs" in event.text for event in events if isinstance(event, Log))
        return [event.loss for event in events if isinstance(event, Step)]

    assert train(2) == pytest.approx(train(0), rel=1e-4)


def through_cache(device, triton, dtype, layer, shapes):
    """`layer(row, *tensors)` on two prompts, one long enough for its keys to be split, and then on one more token."""
    generator = torch.Generator().manual_seed(0)
    cache = Cache(torch.device(device))
    lengths = [600, 2]
    cache.places.grow(700)
    cache.slots.grow(2)
    slots = cache.slots.take(2)
    places = [cache.places.take(length + 1)[::-1].copy() for length in lengths]
    for slot, own in zip(slots, places, strict=True):
        cache.list_places(slot, own)
    parts = [Part(own[:-1], 0, own[:-1], slot) for slot, own in zip(slots, places, strict=True)]
    where = [torch.tensor(values, device=device) for values in (slots.tolist(), lengths)]
    rows = [(PromptRow(cache, parts, triton), 602), (StepRow(cache, *where, [601, 3], triton), 2)]
    return [
        layer(row, *(torch.randn(tokens, *shape, generator=generator).to(device, dtype) for shape in shapes))
        for row, tokens in rows
    ]


def assert_kernel_agrees(layer, shapes, dtype, device="cuda"):
    found, expected = (through_cache(device, triton, dtype, layer, shapes) for triton in (True, False))
    for ours, own in zip(found, expected, strict=True):
        assert (ours - own).float().norm() < (1e-4 if dtype == torch.float32 else 0.02) * own.float().norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("width", "value_width", "options"),
    [(128, 128, {}), (512, 512, {}), (64, 64, {"window": 520, "sinks": True}), (96, 40, {"softcap": 2.0})],
)
def test_the_attention_kernel_agrees_with_torch(width, value_width, options, dtype, device="cuda"):
    sinks = torch.linspace(-1, 6, 6, device=device) if options.get("sinks") else None
    form = attention.Form(None, options.get("window"), options.get("softcap"), sinks)
    shapes = [(6, width), (2, width), (2, value_width)]
    assert_kernel_agrees(lambda row, *qkv: row.attend(*qkv, form), shapes, dtype, device)


@pytest.mark.parametrize(("width", "value_width", "delta"), [(128, 128, True), (24, 40, False)])
def test_the_scan_kernel_agrees_with_torch(width, value_width, delta, device="cuda"):
    def layer(row, q, k, v, g, beta):
        k = torch.nn.functional.normalize(k, dim=2)
        return row.scan(Ops(), q, k, v, -g.abs() / 9, beta.sigmoid() if delta else None)

    assert_kernel_agrees(layer, [(2, width), (2, width), (4, value_width), (4,), (4,)], torch.float32, device)


@pytest.mark.parametrize(("taps", "silu"), [(4, True), (3, False)])
def test_the_convolution_kernel_agrees_with_torch(taps, silu, device="cuda"):
    weight = torch.randn(1100, taps, generator=torch.Generator().manual_seed(0)).to(device)

    def layer(row, x):
        """The state is compared too."""
        y = row.convolve(Ops(), x[:, :1100], weight, None if silu else weight[:, 0].clone(), silu=silu)
        return torch.cat([y, row._cache.slots.tensors[0][2:].flatten(0, 1)])

    assert_kernel_agrees(layer, [(1200,)], torch.float32, device)
