"""Runs whose blocks and activations stay in RAM, from the plan to the export."""

import weakref

import pytest
import torch
from pytest import approx

from studio import jobs
from studio.config import ChatConfig, EvaluateConfig, ExportConfig, RunConfig, SamplingConfig
from studio.engine.model import loader, parked, streaming
from studio.engine.train.objectives.sft import Sft
from studio.errors import StudioError
from studio.events import Log, Monitor, Samples
from tests import tiny, today
from tests.export.support import export
from tests.models import quantized, whole
from tests.training.runs import column, stopping_at, train, weights

DEPTH = 4
IN_RAM = {"training.streamed_blocks": DEPTH, "training.offload_activations": True}
ON_GPU = {"device": "cuda:0", "training.precision": "auto"}


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "deep", num_hidden_layers=DEPTH)


@pytest.fixture
def streamed(monkeypatch):
    """The counts of blocks that models are told to stream."""
    counts = []
    stream = streaming.stream
    monkeypatch.setattr(
        streaming, "stream", lambda model, count: (counts.append(count), stream(model, count))
    )
    return counts


def assert_same(run, expected):
    assert column(run) == column(expected)
    assert column(run, "eval_loss") == column(expected, "eval_loss")
    torch.testing.assert_close(weights(run / "final"), weights(expected / "final"), rtol=0, atol=0)


def texts(events):
    return [event.text for event in events if isinstance(event, Log)]


@pytest.mark.parametrize(
    "changes",
    [{}, {"tuning.base_bits": 8, "training.fused": False}, {"tuning.base_bits": 4, "tuning.kind": "dora"}],
    ids=str,
)
def test_a_run_from_ram_is_the_same_run_also_when_resumed(
    changes, deep_model, run_config, tmp_path, streamed
):
    changes = changes | {"model": str(deep_model), "training.max_steps": 2}
    expected = train(run_config, tmp_path / "resident", changes)
    run = train(run_config, tmp_path / "streamed", changes | IN_RAM, stopping_at(1))
    jobs.resume(run)
    assert streamed == [DEPTH, DEPTH]
    assert_same(run, expected)


def test_packed_experts_stream_and_answer_the_samples(run_config, tmp_path, streamed):
    base = today.save(tmp_path / "base", "qwen3-moe")
    changes = {"model": str(base), "tuning.base_bits": 4, "training.max_steps": 1, "evaluation.samples": 1}
    changes |= {"evaluation.sample_tokens": 3}
    resident, from_ram = [], []
    expected = train(run_config, tmp_path / "resident", changes, Monitor(resident.append))
    assert_same(train(run_config, tmp_path / "run", changes | IN_RAM, Monitor(from_ram.append)), expected)
    samples = [[one for one in events if isinstance(one, Samples)] for events in (resident, from_ram)]
    assert streamed and samples[0] == samples[1] != []


def test_a_bitsandbytes_checkpoint_streams_as_stored(run_config, tmp_path, streamed):
    base, _ = quantized.bitsandbytes(tmp_path, "qwen3")
    changes = {"model": str(base), "training.max_steps": 1}
    expected = train(run_config, tmp_path / "resident", changes)
    assert_same(train(run_config, tmp_path / "run", changes | IN_RAM), expected)
    assert streamed


def test_a_model_too_large_for_its_device_is_judged_and_exported(
    deep_model, run_config, tmp_path, monkeypatch, streamed
):
    changes = {"model": str(deep_model), "tuning.base_bits": 4, "training.max_steps": 1}
    run = train(run_config, tmp_path / "run", changes)
    data = {"path": str(tiny.write_jsonl(tmp_path / "test.jsonl", [{"text": "It is red."}]))}

    def results(name):
        jobs.export(
            ExportConfig(source=str(run), format="safetensors", out=str(tmp_path / name), check=False)
        )
        verdict = jobs.evaluate(EvaluateConfig.parse({"source": str(run), "data": data, "device": "cpu"}))
        return {"loss": torch.tensor(verdict.scores.loss), **whole.tensors(tmp_path / name)}

    expected = results("resident")
    monkeypatch.setattr(loader, "blocks_to_stream", lambda *_: DEPTH)
    torch.testing.assert_close(results("streamed"), expected, rtol=0, atol=0)
    assert streamed == [DEPTH, DEPTH]


def test_adapters_that_share_a_streamed_base_chat_as_before(
    deep_model, run_config, tmp_path, monkeypatch, streamed
):
    changes = {"model": str(deep_model), "training.max_steps": 1, "training.learning_rate": 0.1}
    runs = [
        str(train(run_config, tmp_path / kind, changes | {"tuning.kind": kind})) for kind in ("lora", "dora")
    ]

    def answers(sources):
        with jobs.Chat(ChatConfig(sources=sources, device="cpu")) as chat:
            replies = chat.reply(
                [{"role": "user", "content": "Hi"}], SamplingConfig(temperature=0, max_tokens=4)
            )
        return [reply.text for reply in replies]

    expected = answers(runs)
    monkeypatch.setattr(loader, "blocks_to_stream", lambda *_: DEPTH)
    assert answers(runs) == expected
    assert answers(runs[:1]) == expected[:1]  # Alone and resident, its adapter would be merged.
    assert streamed == [DEPTH, DEPTH]


def short_of_memory(monkeypatch, is_enough):
    """As on a GPU, RAM is spare. A pass fails halfway, unless `is_enough(network)`."""
    loss = Sft.loss

    def halfway(objective, *args):
        values = loss(objective, *args)
        if torch.is_grad_enabled() and not is_enough(objective.network):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return values

    monkeypatch.setattr(parked, "spare_ram", lambda _: 2**30)
    monkeypatch.setattr(Sft, "loss", halfway)


def test_running_out_of_memory_ends_in_streaming_with_the_same_result(
    deep_model, run_config, tmp_path, monkeypatch
):
    changes = {"model": str(deep_model), "training.micro_batch_tokens": 1, "training.max_steps": 2}
    expected = train(run_config, tmp_path / "roomy", changes)
    short_of_memory(monkeypatch, lambda network: streaming.count(network.model) == DEPTH)
    events = []
    assert_same(train(run_config, tmp_path / "cramped", changes, Monitor(events.append)), expected)
    remedies = [text.split(" so ")[1].split(".")[0] for text in texts(events) if "Memory ran out" in text]
    assert remedies == [
        "gradient checkpointing is now on",
        "activations now wait in RAM",
        "3 of the model's 4 blocks now stream from RAM",
        "4 of the model's 4 blocks now stream from RAM",
    ]


def test_a_model_that_fails_halfway_through_loading_is_freed(run_config, tmp_path, monkeypatch):
    loaded = []

    def no_room(model, _count):
        loaded.append(weakref.ref(model))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(streaming, "stream", no_room)
    with pytest.raises(StudioError) as kept:
        train(run_config, tmp_path / "run", IN_RAM)
    assert "don't fit" in kept.value.cause
    assert loaded[0]() is None


def test_a_lack_of_memory_before_the_first_step_has_a_remedy(run_config, tmp_path, monkeypatch):
    def no_room(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("studio.engine.forward.trial.Trial._own", no_room)
    with pytest.raises(StudioError, match="not enough memory to train"):
        train(run_config, tmp_path / "run")


def test_weights_that_are_trained_never_stream(run_config, tmp_path, monkeypatch, streamed):
    short_of_memory(monkeypatch, lambda _: False)
    events = []
    with pytest.raises(StudioError, match="not enough memory"):
        train(run_config, tmp_path / "run", {"tuning.kind": "full"} | IN_RAM, Monitor(events.append))
    assert not streamed
    assert any(text.startswith("No blocks stream") for text in texts(events))


def test_only_checkpointed_activations_can_be_offloaded(run_config):
    with pytest.raises(StudioError, match="gradient_checkpointing to auto"):
        run_config(IN_RAM | {"training.gradient_checkpointing": False})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "stored", "changes"),
    [
        ("qwen3", None, {"tuning.base_bits": 8, "tuning.kind": "dora"}),
        ("qwen3", quantized.bitsandbytes, {}),
        ("gemma4-e", None, {}),
        ("qwen3-moe", None, {"tuning.base_bits": 4}),
        ("gpt-oss", quantized.mxfp4, {"tuning.base_bits": 8}),
    ],
)
def test_on_a_gpu_a_streamed_run_trains_chats_and_exports(
    family, stored, changes, run_config, tmp_path, monkeypatch
):
    base = stored(tmp_path, family)[0] if stored else today.save(tmp_path / "base", family)
    expected = whole.train(run_config, base, ON_GPU | changes | {"output_dir": str(tmp_path / "resident")})
    run = whole.train(run_config, base, ON_GPU | changes | IN_RAM)
    assert column(run)[0] == column(expected)[0]
    assert column(run) == approx(column(expected), rel=0.01)
    answer = whole.chat(run, "cuda:0")
    monkeypatch.setattr(loader, "blocks_to_stream", lambda *_: DEPTH)
    assert whole.chat(run, "cuda:0") in {answer, *whole.nearly_greedy(run)}
    assert export(run, tmp_path / "merged", "safetensors", device="cuda:0").verdict == "passed"


@pytest.mark.gpu
def test_on_a_gpu_a_model_larger_than_the_cap_streams_by_itself(run_config, tmp_path):
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
    }
    model = tiny.save(tmp_path / "large", dtype="bfloat16", initializer_range=0.02, **sizes)  # 1.2 GiB
    # At the usual rate this model diverges, which amplifies rounding.
    changes = ON_GPU | {"model": str(model), "training.learning_rate": 1e-4}
    expected = train(run_config, tmp_path / "roomy", changes)
    baseline = torch.cuda.memory_reserved()  # Earlier tests leave blocks that belong to other streams.
    try:
        torch.cuda.set_per_process_memory_fraction((baseline + 2**30) / torch.cuda.mem_get_info()[1])
        run = train(run_config, tmp_path / "capped", changes)
        assert whole.chat(run, "cuda:0")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert RunConfig.load(run / "run.toml").training.streamed_blocks > 2
    assert column(run) == approx(column(expected), rel=0.01)
