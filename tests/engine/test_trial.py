"""The trial refuses each planted fault with its reason, accepts sound paths, and leaves no trace."""

import contextlib
import dataclasses
import gc
import re
import subprocess
import sys
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from studio.config.address import ModelAddress
from studio.engine import compat
from studio.engine.forward import alterations, attention, trial
from studio.engine.forward.fused import sublayers
from studio.engine.forward.fused.projections import Projections, WorkingCopies
from studio.engine.forward.kernels import ops
from studio.engine.forward.network import Network
from studio.engine.forward.sequences import Sequences
from studio.engine.model import low_bit
from studio.events import Monitor
from studio.models import hub
from tests import tiny
from tests.engine import plain

FUSED = "The fused layers are not used: "
PACKED = "Packed rows are not used: "
GRADIENTS = "their gradients differ from the model's own by "
STATES = "their hidden states differ from the model's own by "
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
ALL_DTYPES = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"]
)
# Each layer amplifies as in a random model 4,096 wide, so that rounding errors grow as fast.
DEEP = {"num_hidden_layers": 32, "initializer_range": 0.16}


def with_lora(model):
    """As a run begins: B is 0."""
    return get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))


def starting(dtype, family="llama", **overrides):
    return with_lora(plain.frozen_in(tiny.model(family, **overrides).requires_grad_(False), dtype))


def assert_refused(network, *beginnings):
    assert len(network.refusals) == len(beginnings), network.refusals
    for refusal, beginning in zip(network.refusals, beginnings, strict=True):
        assert refusal.startswith(beginning) and refusal.endswith(".")
    assert not network.fused
    assert network.packed == (not any(refusal.startswith(PACKED) for refusal in network.refusals))


def percentage(refusal):
    return float(re.search(r"([\d.]+)%", refusal)[1])


def spoil_adapter_gradients(monkeypatch, spoil):
    sound = Projections.parameter_grads
    monkeypatch.setattr(Projections, "parameter_grads", lambda *args: list(map(spoil, sound(*args))))


def spoil_attention(monkeypatch, spoil):
    """`spoil(attend, q, k, v, packing, scale, window)` stands in for attention on both packed paths."""
    sound = attention.attend
    monkeypatch.setattr(
        attention,
        "attend",
        lambda q, k, v, packing, scale, window, *_: spoil(sound, q, k, v, packing, scale, window),
    )


def steeper(x, factor):
    """The same values, with the gradient times `factor`."""
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda grad: grad * factor)
    return x


@ALL_DTYPES
@pytest.mark.parametrize("kind", ["lora", "dora", "full", "frozen"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sound_paths_are_accepted(family, kind, dtype):
    model = plain.tuned(family, "full" if kind == "frozen" else kind)
    if kind == "frozen":
        model.requires_grad_(False)
    network = Network(plain.frozen_in(model, dtype), dtype)
    assert network.refusals == []
    assert network.packed
    assert network.fused == (kind in ("lora", "frozen") and family not in ("phi3", "gpt2"))


@pytest.mark.parametrize("seed", range(4))
def test_a_deep_model_is_accepted_in_bf16(seed):
    network = Network(starting(torch.bfloat16, seed=seed, **DEEP), torch.bfloat16)
    assert network.fused and network.refusals == []


@pytest.mark.parametrize("seed", range(4))
def test_experts_are_accepted_though_rounding_can_reroute_a_token(seed):
    model = starting(torch.bfloat16, "mixtral", seed=seed, num_local_experts=8, num_hidden_layers=4)
    network = Network(model, torch.bfloat16)
    assert network.packed and network.refusals == []


def test_a_router_that_reads_the_wrong_input(monkeypatch):
    """The trial gives routers the reference's input, which must not hide this."""
    model = plain.frozen_in(plain.adapted("gemma4-moe"), torch.bfloat16)
    sound = sublayers.MlpBesideExperts.__call__

    def misrouted(sublayer, x, inputs):
        with sublayer._layer.router.register_forward_pre_hook(lambda _, args: args[0].flip(1), prepend=True):
            return sound(sublayer, x, inputs)

    monkeypatch.setattr(sublayers.MlpBesideExperts, "__call__", misrouted)
    assert_refused(Network(model, torch.bfloat16), FUSED + STATES)


def test_a_noisy_model_is_held_to_its_own_noise(monkeypatch):
    """Attention this sharp turns a rounding error into another choice of token."""
    model = starting(torch.bfloat16, initializer_range=0.6)
    assert Network(model, torch.bfloat16).refusals == []
    monkeypatch.setattr(trial, "_NOISE_SAMPLES", 0)
    assert Network(model, torch.bfloat16).refusals


@ALL_DTYPES
@pytest.mark.parametrize("shape", [{}, DEEP], ids=["shallow", "deep"])
def test_gradients_that_are_a_fifth_too_large(shape, dtype, monkeypatch):
    spoil_adapter_gradients(monkeypatch, lambda grad: grad * 1.21)
    network = Network(starting(dtype, **shape), dtype)
    assert_refused(network, FUSED + GRADIENTS)
    assert percentage(network.refusals[0]) == pytest.approx(21, abs=2)


@DTYPES
def test_gradients_that_point_a_fifth_astray(dtype, monkeypatch):
    spoil_adapter_gradients(monkeypatch, lambda grad: grad + 0.21 * grad.flip(0, 1))
    assert_refused(Network(starting(dtype, **DEEP), dtype), FUSED + GRADIENTS)


@DTYPES
def test_a_wrong_gradient_of_one_kind_of_matrix(dtype, monkeypatch):
    spoil_adapter_gradients(monkeypatch, lambda grad: grad * 1.21 if grad.shape == (4, 128) else grad)
    assert_refused(Network(starting(dtype), dtype), FUSED + GRADIENTS)


@DTYPES
def test_a_wrong_backward_kernel(dtype, monkeypatch):
    sound = ops._rotate_
    monkeypatch.setattr(ops, "_rotate_", lambda x, rope, _sign: sound(x, rope, 1.0))
    assert_refused(Network(starting(dtype), dtype), FUSED + GRADIENTS)


@DTYPES
def test_a_wrong_backward_pass_in_full_tuning(dtype, monkeypatch):
    spoil_attention(monkeypatch, lambda attend, *args: steeper(attend(*args), 1.21))
    assert_refused(Network(plain.tuned(kind="full"), dtype), PACKED + GRADIENTS)


@DTYPES
def test_a_wrong_adapter_scale_that_a_zero_b_hides(dtype, monkeypatch):
    sound = WorkingCopies.refresh

    def halved(copies):
        sound(copies)
        for lora_b in copies._bs:
            lora_b /= 2

    monkeypatch.setattr(WorkingCopies, "refresh", halved)
    assert_refused(Network(starting(dtype), dtype), FUSED + "their")
    monkeypatch.setattr(alterations, "perturbed_adapters", lambda *_: contextlib.nullcontext())
    assert Network(starting(dtype), dtype).fused


@DTYPES
@pytest.mark.parametrize("trained", [True, False])
def test_wrong_keys_for_a_shared_start(trained, dtype, monkeypatch):
    def one_too_late(attend, q, k, v, packing, *rest):
        slots = packing.key_slots
        if slots is not None:
            slots = slots.clone()
            slots[-packing.keys[-1] : -packing.queries[-1]] += 1
        return attend(q, k, v, dataclasses.replace(packing, key_slots=slots), *rest)

    spoil_attention(monkeypatch, one_too_late)
    model = starting(dtype)
    if not trained:
        model.requires_grad_(False)
    assert_refused(Network(model, dtype), FUSED + STATES, PACKED + STATES)


@DTYPES
@pytest.mark.parametrize(
    "spoil", [lambda _: None, lambda window: window and window + 1], ids=["ignored", "wider"]
)
@pytest.mark.parametrize(
    ("family", "overrides", "refusals"),
    [
        ("mistral", {}, [FUSED, PACKED]),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 1}, [FUSED, PACKED]),
        ("gemma3_text", {}, [FUSED, PACKED]),
    ],
)
def test_a_wrong_window_of_a_real_size(family, overrides, refusals, spoil, dtype, monkeypatch):
    model = starting(dtype, family, sliding_window=4096, **overrides)
    assert Network(model, dtype).refusals == []
    spoil_attention(monkeypatch, lambda attend, *args: attend(*args[:-1], spoil(args[-1])))
    assert_refused(Network(model, dtype), *(refusal + "their" for refusal in refusals))


def test_a_window_that_only_the_mask_knows_of_is_refused():
    network = Network(plain.tuned("llama", "full", sliding_window=4096), torch.float32)
    assert_refused(
        network, PACKED + "trying them raised NotImplementedError (the model keeps its sliding window"
    )


@DTYPES
def test_a_leak_into_the_next_example(dtype):
    model = plain.tuned(kind="full")
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, __, out: out + 0.1 * torch.nn.functional.pad(out, (0, 0, 1, -1))
    )
    assert_refused(Network(model, dtype), PACKED + "with them, one example changes the next by")


@DTYPES
@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
def test_a_convolution_that_reaches_into_the_example_before(name, dtype, monkeypatch):
    positions = Sequences.positions.func
    monkeypatch.setattr(Sequences, "positions", property(lambda sequences: positions(sequences) + 1))
    network = Network(plain.frozen_in(plain.adapted(name), dtype), dtype)
    leak = "with them, one example changes the next by"
    assert_refused(network, FUSED + leak, PACKED + leak)


def test_faulty_kernels_give_way_to_torchs(monkeypatch):
    class Faulty(ops.Ops):
        name = "Triton"

        def glu(self, gate_up, gelu):
            return super().glu(gate_up, not gelu)

    monkeypatch.setattr("studio.engine.forward.network.ops_for", lambda _: Faulty())
    network = Network(starting(torch.float32), torch.float32)
    [refusal] = network.refusals
    assert refusal.startswith("Triton's kernels are not used: " + STATES)
    assert network.describe().endswith("fused layers in torch")


@DTYPES
def test_a_private_api_that_raises(dtype, monkeypatch):
    def changed(*_):
        raise TypeError("_foreach_copy_() takes 1 positional argument\nbut 2 were given.")

    monkeypatch.setattr(torch, "_foreach_copy_", changed)
    assert Network(starting(dtype), dtype).refusals == [
        FUSED
        + "trying them raised TypeError (_foreach_copy_() takes 1 positional argument but 2 were given)."
    ]


def test_layers_that_cannot_be_built():
    model = starting(torch.float32)
    del model.get_decoder().layers[0].self_attn.k_proj.base_layer.out_features
    assert_refused(Network(model, torch.float32), FUSED + "trying them raised AttributeError")


@DTYPES
def test_gradients_that_are_not_numbers(dtype, monkeypatch):
    spoil_adapter_gradients(monkeypatch, lambda grad: grad * torch.nan)
    assert_refused(Network(starting(dtype), dtype), FUSED + "their results are not finite")


def test_a_model_that_overflows_is_not_blamed_on_the_paths():
    model = starting(torch.float16)
    model.get_decoder().norm.weight.fill_(60_000)
    network = Network(model, torch.float16)
    assert not network.packed
    assert ["model's own results are not finite" in refusal for refusal in network.refusals] == [True] * 3


def test_a_lack_of_memory_is_raised_and_the_model_restored(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(compat, "copy_", exhausted)
    model = starting(torch.float32, "mistral", sliding_window=4096)
    with pytest.raises(torch.OutOfMemoryError):
        Network(model, torch.float32)
    assert model.config.sliding_window == 4096
    assert not any(tensor.any() for name, tensor in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**14], ids=["underflow", "overflow"])
def test_fp16_gradients_are_brought_into_range(factor, monkeypatch):
    model = starting(torch.float16)
    model.get_decoder().norm.register_forward_hook(lambda _, __, out: steeper(out, factor))
    assert Network(model, torch.float16).refusals == []
    spoil_adapter_gradients(monkeypatch, lambda grad: grad * 1.21)
    network = Network(model, torch.float16)
    assert_refused(network, FUSED + GRADIENTS)
    assert percentage(network.refusals[0]) == pytest.approx(21, abs=1)


@DTYPES
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_base(bits, dtype, tiny_model, monkeypatch):
    quantization = low_bit.loading_config(bits, dtype)
    base = AutoModelForCausalLM.from_pretrained(
        tiny_model, dtype=dtype, device_map={"": "cpu"}, quantization_config=quantization
    )
    low_bit.prepare(base, dtype, dtype)
    model = with_lora(base)
    assert Network(model, dtype).fused
    spoil_adapter_gradients(monkeypatch, lambda grad: grad * 1.21)
    assert_refused(Network(model, dtype), FUSED + GRADIENTS)


def test_gradients_are_compared_under_no_grad(monkeypatch):
    spoil_adapter_gradients(monkeypatch, lambda grad: grad * 1.21)
    with torch.no_grad():
        assert_refused(Network(starting(torch.float32), torch.float32), FUSED + GRADIENTS)
        assert not torch.is_grad_enabled()


def test_a_model_with_no_backward_pass_can_be_measured():
    def refuse(_):
        raise NotImplementedError("no backward pass")

    def without_backward(_module, _inputs, out):
        if out.requires_grad:
            out.register_hook(refuse)

    model = tiny.model()
    with torch.inference_mode():
        assert Network(model, torch.float32).refusals == []
    model.model.layers[0].mlp.register_forward_hook(without_backward)
    assert Network(model, torch.float32).refusals == []


def test_paths_that_were_never_possible_are_not_refusals():
    assert Network(plain.tuned("mamba", "full", state_size=4), torch.float32).refusals == []
    assert Network(plain.tuned(), torch.float32, fused=False).refusals == []


@DTYPES
@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize(
    ("family", "kind"), [("mistral", "lora"), ("gemma3_text", "dora"), ("qwen2", "full")]
)
def test_the_trial_leaves_no_trace(family, kind, faulty, dtype, monkeypatch):
    if faulty:
        spoil_attention(monkeypatch, lambda attend, *args: attend(*args).flip(-1))
    model = plain.frozen_in(plain.tuned(family, kind), dtype)

    def state():
        weights = {name: one.view(torch.uint8).tolist() for name, one in model.state_dict().items()}
        modules = [
            (one.training, compat.has_hooks(one), "forward" in vars(one), vars(one).get("sliding_window"))
            for one in model.modules()
        ]
        attention_name = compat.attention_name(model.config)
        return weights, modules, model.config.to_dict(), attention_name, torch.get_rng_state().tolist()

    before = state()
    assert bool(Network(model, dtype).refusals) == faulty
    assert state() == before
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_the_model_is_freed_without_a_garbage_collection(kind, monkeypatch):
    spoil_attention(monkeypatch, lambda *_: 1 / 0)
    model = plain.tuned(kind=kind)
    weight = weakref.ref(model.get_decoder().layers[0].input_layernorm.weight)
    gc.collect()
    gc.disable()
    try:
        assert Network(model, torch.float32).refusals
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_full_tuning_holds_no_gradients_or_copies_of_weights():
    model = plain.tuned(kind="full", intermediate_size=1024)
    weight_sized = []
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: weight_sized.append(grad.shape))

    def note(tensor):
        if tensor.numel() == 64 * 1024:
            weight_sized.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        assert Network(model, torch.bfloat16).packed
    assert weight_sized == []


def test_the_processes_of_a_sharded_model_decide_as_one(tmp_path):
    command = [sys.executable, "-m", "tests.engine.sharded_trial", str(tmp_path)]
    processes = [
        subprocess.Popen([*command, rank], stderr=subprocess.PIPE, text=True, encoding="utf-8")
        for rank in "01"
    ]
    try:
        errors = [process.communicate(timeout=300)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(errors)


@pytest.mark.real
@DTYPES
def test_a_real_model(dtype, monkeypatch):
    # huggingface_hub's own download trusts its links, which Wine reports as made and does not make.
    folder = hub.fetch(ModelAddress("HuggingFaceTB/SmolLM2-135M-Instruct"), Monitor(), weights=True)
    model = with_lora(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))
    assert Network(model, dtype).fused
    spoil_adapter_gradients(monkeypatch, lambda grad: grad * 1.21)
    assert_refused(Network(model, dtype), FUSED + GRADIENTS)
