"""What each private API of a library does. `test_NAME`, or `test_NAME__CASE`, is the test of `compat.NAME`."""

import copy
import inspect
import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from packaging.requirements import Requirement
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.utils import logging

from studio import jobs
from studio.engine import compat
from tests import hub as stand_in
from tests import tiny, today
from tests.engine import mixtures, plain

IDS = torch.arange(3, 15)[None]


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS, use_cache=False).logits


def lora_layer(**settings):
    """With B not 0."""
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["0"], **settings)
    layer = get_peft_model(nn.Sequential(nn.Linear(16, 8)), config).get_base_model()[0]
    nn.init.normal_(layer.lora_B["default"].weight)
    return layer


def quantized_layer(folder, **settings):
    config = BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map={"": "cpu"})
    return model.model.layers[0].mlp.up_proj


def adam_with_gradient(device="cpu"):
    weight = nn.Parameter(torch.linspace(-1, 1, 6, device=device))
    weight.grad = torch.linspace(1, 2, 6, device=device)
    return weight, torch.optim.AdamW([weight], lr=0.1, fused=True)


@pytest.fixture(scope="module")
def gguf_path(tiny_model, tmp_path_factory):
    from tests.export.support import export

    folder = tmp_path_factory.mktemp("gguf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHETSTONE_HOME", str(folder / "home"))
        return export(tiny_model, folder / "out", quants=["Q8_0"], check=False).models[0].path


def from_gguf(path):
    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)


def test_every_function_has_a_test():
    tested = {
        name.removeprefix("test_").rsplit("__", 1)[0]: inspect.getsource(test)
        for name, test in globals().items()
        if name.startswith("test_")
        and not any(mark.name == "gpu" for mark in getattr(test, "pytestmark", ()))
    }
    public = [
        name
        for name, function in inspect.getmembers(compat, inspect.isfunction)
        if function.__module__ == compat.__name__ and not name.startswith("_")
    ]
    assert public
    assert [name for name in public if f"compat.{name}(" not in tested.get(name, "")] == []


def test_importing_compat_loads_no_optional_library():
    code = "import sys, studio.engine.compat; print({'peft', 'bitsandbytes'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, encoding="utf-8").strip() == "set()"
    )


# torch


def test_cpu_has_amx(monkeypatch):
    monkeypatch.undo()  # Other tests hide AMX.
    found = compat.cpu_has_amx()
    assert isinstance(found, bool)
    assert isinstance(torch.cpu._init_amx(), bool)  # Without AMX, the call above does not get this far.
    if psutil.LINUX:
        assert found == ("amx_tile" in Path("/proc/cpuinfo").read_text(encoding="utf-8"))


def test_cpu_has_bf16(monkeypatch):
    monkeypatch.undo()  # Other tests hide AVX-512.
    found = compat.cpu_has_bf16()
    assert isinstance(found, bool)
    if psutil.LINUX:
        assert found == ("avx512_bf16" in Path("/proc/cpuinfo").read_text(encoding="utf-8"))


def test_norms():
    assert compat.norms((torch.tensor([3.0, -4.0]), torch.ones(3, 3))).tolist() == [5, 3]


def test_scale_():
    tensors = (torch.ones(2), torch.full((1, 1), 4.0))
    compat.scale_(tensors, torch.tensor(0.5))
    assert [tensor.tolist() for tensor in tensors] == [[0.5, 0.5], [[2]]]


def test_allocate_moments():
    weight, adam = adam_with_gradient()
    expected, untouched = adam_with_gradient()
    compat.allocate_moments(adam, weight)
    allocated = dict(adam.state[weight])
    adam.step()
    untouched.step()
    torch.testing.assert_close(allocated, untouched.state[expected], rtol=0, atol=0)
    assert weight.equal(expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_step_unless(device):
    weight, adam = adam_with_gradient(device)
    expected, untouched = adam_with_gradient(device)
    compat.step_unless(adam, torch.tensor(True, device=device))
    assert weight.equal(expected)
    compat.step_unless(adam, torch.tensor(False, device=device))
    untouched.step()
    assert weight.equal(expected)
    torch.testing.assert_close(adam.state[weight], untouched.state[expected], rtol=0, atol=0)


def test_scaled():
    tensors = [torch.ones(2), torch.ones(3)]
    assert [one.tolist() for one in compat.scaled(tensors, [2.0, 0.5])] == [[2, 2], [0.5, 0.5, 0.5]]


def test_copy_():
    stack = torch.zeros(3, 2, dtype=torch.bfloat16)
    compat.copy_(list(stack.split([1, 2])), [torch.ones(1, 2), torch.full((2, 2), 2.0)])
    assert stack.tolist() == [[1, 1], [2, 2], [2, 2]]


@pytest.mark.parametrize("gelu", [False, True])
def test_activation_backward_(gelu):
    both, grad = torch.randn(2, 5, 8)
    leaf = both[:, :4].clone().requires_grad_()
    (F.gelu(leaf, approximate="tanh") if gelu else F.silu(leaf)).backward(grad[:, :4])
    compat.activation_backward_(grad[:, :4], both[:, :4], gelu)
    torch.testing.assert_close(both[:, :4], leaf.grad)


class Received(TorchDispatchMode):
    """Without a GPU: what each parameter of a real operator receives."""

    def __init__(self, operator):
        super().__init__()
        self.operator = operator.default
        self.values = {}

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator is self.operator:
            names = [argument.name for argument in operator._schema.arguments]
            self.values.update(zip(names, args, strict=False), **kwargs)
        return operator(*args, **(kwargs or {}))

    def besides(self, **tensors):
        assert all(self.values.pop(name) is tensor for name, tensor in tensors.items())
        return {name: value for name, value in self.values.items() if not isinstance(value, torch.Tensor)}


def attention_inputs(key_heads):
    q = torch.empty(5, 4, 16, device="meta", dtype=torch.bfloat16, requires_grad=True)
    k, v = (q.new_empty(9, key_heads, 16) for _ in range(2))
    return q, k, v, compat.Spans(*(q.new_empty(3, dtype=torch.int32) for _ in range(2)), 3, 6)


FLASH_OPTIONS = {"max_q": 3, "max_k": 6, "dropout_p": 0.0, "is_causal": True, "scale": 0.25}
FLASH_OPTIONS |= {"window_size_left": 3, "window_size_right": 0}


def test_flash_attention():
    q, k, v, spans = attention_inputs(2)
    with Received(torch.ops.aten._flash_attention_forward) as received:
        out, _ = compat.flash_attention(q, k, v, spans, 0.25, 4)
    options = received.besides(query=q, key=k, value=v, cum_seq_q=spans[0], cum_seq_k=spans[1])
    assert options == FLASH_OPTIONS | {"return_debug_mask": False}
    assert out.shape == q.shape
    assert "FlashAttention" in out.grad_fn.name()


def test_flash_attention_backward():
    q, k, v, spans = attention_inputs(2)
    grad, out, log_sums = torch.empty_like(q), torch.empty_like(q), q.new_empty(4, 5).float()
    with Received(torch.ops.aten._flash_attention_backward) as received:
        grads = compat.flash_attention_backward(grad, (q, k, v, out, log_sums), spans, 0.25, 4)
    tensors = {"query": q, "key": k, "value": v, "cum_seq_q": spans[0], "cum_seq_k": spans[1]}
    assert received.besides(grad_out=grad, out=out, logsumexp=log_sums, **tensors) == FLASH_OPTIONS
    assert [one.shape for one in grads] == [q.shape, k.shape, v.shape]


def test_efficient_attention():
    q, k, v, spans = attention_inputs(4)
    with Received(torch.ops.aten._efficient_attention_forward) as received:
        out = compat.efficient_attention(q, k, v, spans, 0.25)
    assert received.besides(cu_seqlens_q=spans[0], cu_seqlens_k=spans[1]) == {
        "bias": None,
        "max_seqlen_q": 3,
        "max_seqlen_k": 6,
        "dropout_p": 0.0,
        "custom_mask_type": 2,
        "compute_log_sumexp": True,
        "scale": 0.25,
    }
    assert out.shape == q.shape
    assert "EfficientAttention" in out.grad_fn.next_functions[0][0].name()


@pytest.mark.parametrize("hook", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(hook):
    layer = nn.Linear(2, 2)
    with getattr(layer, f"register_{hook}_hook")(lambda *_: None):
        assert compat.has_hooks(layer)
    assert not compat.has_hooks(layer)


def test_release_pinned_memory():
    if not torch.cuda.is_available():  # Only a build for GPUs has the function, but every build declares it.
        assert "def _host_emptyCache(" in Path(torch.__file__).with_name("_C").joinpath(
            "__init__.pyi"
        ).read_text(encoding="utf-8")
        return
    torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    held = torch.cuda.host_memory_stats()["num_host_free"]
    compat.release_pinned_memory()
    assert torch.cuda.host_memory_stats()["num_host_free"] > held


@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_abandon_sharded_pass(fails_in, tmp_path, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    def fail(*_):
        raise ArithmeticError

    def fail_later(_module, _inputs, out):
        out.register_hook(fail)

    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
    x = torch.ones(2, 4, requires_grad=True)
    reference = copy.deepcopy(model)
    monkeypatch.chdir(tmp_path)  # On Windows, a FileStore's path must be in the code page.
    dist.init_process_group("gloo", store=dist.FileStore("store", 1), rank=0, world_size=1)
    try:
        for block in model:
            fully_shard(block, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
        model(x)
        failing = model[1][0].register_forward_hook(fail if fails_in == "forward" else fail_later)
        with failing, pytest.raises(ArithmeticError):
            torch.autograd.grad(model(x).sum(), x)
        assert not all(isinstance(parameter, DTensor) for parameter in model.parameters())
        compat.abandon_sharded_pass(model)
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        found = {name: grad.full_tensor() for name, grad in plain.gradients(model, model(x).sum()).items()}
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(found, plain.gradients(reference, reference(x).sum()))


# kernels


def test_refuse_hub_kernels(monkeypatch):
    from bitsandbytes.backends.cpu import ops

    kernels = pytest.importorskip("kernels")
    monkeypatch.setattr(kernels, "get_kernel", None)
    compat.refuse_hub_kernels()
    [(repo, function)] = re.findall(r'get_kernel\(\s*"(.+?)".*?\)\.(\w+)', inspect.getsource(ops), re.DOTALL)
    assert getattr(kernels.get_kernel(repo, version=1), function) is None
    with pytest.raises(FileNotFoundError, match="fetches no kernels"):
        kernels.get_kernel("acme/kernel", version=1)


def test_training_a_local_model_asks_the_hub_nothing(run_config, monkeypatch, tmp_path):
    """bitsandbytes asks as it is imported, so that part needs a new process."""
    with stand_in.serving({}, monkeypatch, tmp_path) as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        environ = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        environ |= {
            "https_proxy": address,
            "no_proxy": "127.0.0.1",
        }  # It hears what is meant for others, too.
        command = [sys.executable, "-c", "import studio.engine, bitsandbytes"]
        done = subprocess.run(
            command, env=environ, capture_output=True, text=True, check=True, encoding="utf-8"
        )
        jobs.train(run_config({"training.max_steps": 1, "tuning.base_bits": 4}))
    assert hub.requests == []
    assert "kernels-community" not in done.stderr


# transformers


def test_use_builtin_kernels(tmp_path):
    tiny.model("mixtral", num_local_experts=2).save_pretrained(tmp_path)
    expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path))
    stored = json.loads((tmp_path / "config.json").read_text(encoding="utf-8"))
    for key in ("attn_implementation", "experts_implementation"):
        (tmp_path / "config.json").write_text(json.dumps(stored | {key: "planted"}), encoding="utf-8")
        with pytest.raises((ValueError, KeyError), match="planted"):
            logits(
                AutoModelForCausalLM.from_pretrained(tmp_path, config=AutoConfig.from_pretrained(tmp_path))
            )
        config = AutoConfig.from_pretrained(tmp_path)
        compat.use_builtin_kernels(config)
        assert logits(AutoModelForCausalLM.from_pretrained(tmp_path, config=config)).equal(expected)


def test_attention_name():
    model = tiny.model()
    assert compat.attention_name(model.config) == "eager"
    model.set_attn_implementation("sdpa")
    assert compat.attention_name(model.config) == "sdpa"


def test_is_experts():
    found = [name for name, module in mixtures.plain("gpt-oss").named_modules() if compat.is_experts(module)]
    assert found == ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]


def test_set_experts_name():
    experts = mixtures.first_experts(mixtures.plain("gemma4-moe"))
    ALL_EXPERTS_FUNCTIONS.register("echo", lambda *args, **kwargs: (args, kwargs))
    compat.set_experts_name(experts, "echo")
    assert experts(1, extra=2) == ((experts, 1), {"extra": 2})
    assert "echo" not in experts.config.to_json_string()


def test_expert_activation():
    inner = torch.randn(3, 8)
    gated, ungated = (mixtures.first_experts(mixtures.plain(name)) for name in ("qwen3-moe", "nemotron3-moe"))
    torch.testing.assert_close(compat.expert_activation(gated, inner), F.silu(inner[:, :4]) * inner[:, 4:])
    torch.testing.assert_close(compat.expert_activation(ungated, inner), inner.relu().square())


def test_has_plain_gate():
    plain = [
        name
        for name in mixtures.LAYOUTS
        if compat.has_plain_gate(mixtures.first_experts(mixtures.plain(name)))
    ]
    assert plain == ["qwen3-moe", "gemma4-moe"]


def test_expert_lora_parts():
    model = mixtures.adapt(mixtures.plain("qwen3-moe"))
    layer = mixtures.first_experts(model)
    [(lora_a, lora_b, scaling)] = compat.expert_lora_parts(layer)
    torch.testing.assert_close(scaling * lora_b @ lora_a, layer.get_delta_weight("default"))
    with model.disable_adapter():
        assert not compat.expert_lora_parts(layer)


def test_expert_activations():
    experts = mixtures.first_experts(mixtures.plain("gpt-oss"))
    x = torch.randn(3, 64)
    found = compat.expert_activations(experts, 5, x) @ experts.down_proj[5] + experts.down_proj_bias[5]
    torch.testing.assert_close(found, experts(x, torch.full((3, 1), 5), torch.ones(3, 1)))


def test_lora_factors():
    outer = mixtures.first_experts(mixtures.adapt(mixtures.plain("qwen3-moe")))
    for layer in (outer, outer.base_layer):
        lora_a, lora_b, scaling = compat.lora_factors(outer, layer.parameter_name)
        torch.testing.assert_close(scaling * lora_b @ lora_a, layer.get_delta_weight("default"))
    assert compat.lora_factors(outer, "weight") is None


def recording_attention(calls):
    def attend(_module, q, _k, _v, attention_mask, **options):
        calls.append((attention_mask, options.get("extra")))
        return q.transpose(1, 2), None

    AttentionInterface.register("recording", attend)
    return "recording"


def test_set_attention_name():
    model = tiny.model()
    expected = logits(model)
    calls = []
    compat.set_attention_name(model.config, recording_attention(calls))
    logits(model)
    assert calls == [(None, None)] * 2  # The model builds no mask for an attention that it doesn't know.
    compat.set_attention_name(model.config, "eager")
    assert logits(model).equal(expected)


def test_takes_custom_attention():
    model = tiny.model()
    calls = []
    assert compat.takes_custom_attention(model)
    model.set_attn_implementation(recording_attention(calls))
    model(input_ids=IDS, extra=7)
    assert calls == [(None, 7)] * 2
    assert not compat.takes_custom_attention(tiny.model("bloom"))


def test_is_recurrent():
    assert compat.is_recurrent(tiny.model("mamba", state_size=4))
    assert compat.is_recurrent(tiny.model("recurrent_gemma", num_hidden_layers=3))
    assert not compat.is_recurrent(tiny.model("gemma3_text"))


def test_differs_by_layer():
    config = AutoConfig.for_model("mistral", num_hidden_layers=2, sliding_window=64)
    assert not compat.differs_by_layer(config, "sliding_window")
    config.per_layer_config = {1: {"sliding_window": 16}}
    assert compat.differs_by_layer(config, "sliding_window")
    assert not compat.differs_by_layer(config, "hidden_size")


def test_silence_gguf_progress(gguf_path, capsys):
    compat.silence_gguf_progress()
    try:
        logging.enable_progress_bar()
        from_gguf(gguf_path)
        assert "GGUF" in capsys.readouterr().err
    finally:
        logging.disable_progress_bar()
    from_gguf(gguf_path)
    assert "GGUF" not in capsys.readouterr().err


def test_name_weights_file(tmp_path):
    other, usual = tiny.model(seed=1), tiny.model(seed=2)
    other.save_pretrained(tmp_path / "other")
    usual.save_pretrained(tmp_path)
    (tmp_path / "other/model.safetensors").rename(tmp_path / "named.safetensors")
    config = AutoConfig.from_pretrained(tmp_path)
    for name, expected in (("named.safetensors", other), (None, usual)):
        compat.name_weights_file(config, name)
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, config=config)
        assert loaded.lm_head.weight.equal(expected.lm_head.weight)


def test_device_map_as_given(tiny_model):
    def places(device_map):
        model = AutoModelForCausalLM.from_pretrained(tiny_model, device_map=device_map, use_kernels=False)
        return model.model.norm.weight.device.type, model.lm_head.weight.device.type

    assert places(compat.device_map_as_given({"": "meta", "model.norm.": "cpu"})) == ("cpu", "meta")


def test_ignored_tensors():
    (pattern,) = compat.ignored_tensors(today.model("nemotron-h"))
    assert re.search(pattern, "mtp.layers.0.norm.weight")
    assert compat.ignored_tensors(tiny.model()) == []


def test_conversion_failures(tmp_path, monkeypatch):
    today.save(tmp_path, "qwen3-moe")
    monkeypatch.setattr(torch, "stack", lambda *_, **__: 1 / 0)
    with pytest.raises(RuntimeError) as raised:
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "division by zero" not in str(raised.value)
    assert "division by zero" in compat.conversion_failures(raised.value)[0]


def test_forget_quantizer(gguf_path, tmp_path):
    model = from_gguf(gguf_path)
    compat.forget_quantizer(model)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text(encoding="utf-8"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight.equal(model.lm_head.weight)
    compat.forget_quantizer(model)  # An ordinary model is left alone.


# peft


def test_set_lora_dropout():
    layer = lora_layer().train()
    x = torch.ones(32, 16)
    expected = layer(x)
    compat.set_lora_dropout(layer, 0.5)
    assert not layer(x).allclose(expected)
    compat.set_lora_dropout(layer, 0)
    assert layer(x).equal(expected)
    seen = []
    layer.lora_A["default"].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        layer(x.bfloat16())
    assert seen == [torch.bfloat16]


def fully_adapted():
    """Has each kind of layer that PEFT puts in."""
    config = LoraConfig(
        target_modules=["q_proj"], modules_to_save=["lm_head"], trainable_token_indices=[4, 5]
    )
    model = get_peft_model(tiny.model(), config).get_base_model()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model, [
        "model.layers.0.self_attn.q_proj",
        "model.layers.1.self_attn.q_proj",
        "lm_head",
        "model.embed_tokens",
    ]


def test_adapter_layer_types():
    model, adapted = fully_adapted()
    for name, original in tiny.model().named_modules():
        layer = model.get_submodule(name)
        assert isinstance(layer, compat.adapter_layer_types()) == (name in adapted)
        assert (type(layer) is not type(original)) == (name in adapted)


def test_set_merge():
    def merged(own):
        model = plain.tuned(targets=["q_proj"], num_hidden_layers=1)
        layer = model.get_decoder().layers[0].self_attn.q_proj
        compat.set_merge(layer, lambda merge, **_: stand_in if merge else None)
        if not own:
            compat.set_merge(layer, None)
        return model.merge_and_unload().model.layers[0].self_attn.q_proj

    stand_in = nn.Identity()
    assert merged(own=True) is stand_in
    assert type(merged(own=False)) is nn.Linear


def test_merge_layer():
    model, adapted = fully_adapted()
    expected = logits(model)
    for name in adapted:
        model.set_submodule(name, compat.merge_layer(model.get_submodule(name)))
    assert [type(module) for module in model.modules()] == [type(module) for module in tiny.model().modules()]
    torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)


def test_is_plain_lora():
    assert compat.is_plain_lora(lora_layer())
    assert compat.is_plain_lora(lora_layer(use_rslora=True))
    for settings in ({"use_dora": True}, {"lora_dropout": 0.1}, {"lora_bias": True}):
        assert not compat.is_plain_lora(lora_layer(**settings))
    assert compat.is_plain_lora(lora_layer(lora_dropout=0.1).requires_grad_(False))
    layer = lora_layer()
    layer.merge()
    assert not compat.is_plain_lora(layer)


def test_acting_lora_parts():
    layer = lora_layer(use_dora=True)
    [(lora_a, _, _)] = compat.acting_lora_parts(layer)
    assert lora_a is layer.lora_A["default"].weight
    layer.enable_adapters(False)
    assert compat.acting_lora_parts(layer) == []
    assert compat.is_plain_lora(layer)


@pytest.mark.parametrize("rank_stabilized", [False, True])
def test_lora_parts(rank_stabilized):
    layer = lora_layer(use_rslora=rank_stabilized)
    x = torch.randn(3, 16)
    [(lora_a, lora_b, scaling)] = compat.lora_parts(layer)
    torch.testing.assert_close(layer(x), layer.get_base_layer()(x) + scaling * x @ lora_a.T @ lora_b.T)
    assert {lora_a, lora_b} == {parameter for parameter in layer.parameters() if parameter.requires_grad}


@torch.no_grad()
def test_adapter_selector():
    def config():
        return LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)

    ids = torch.tensor([[5, 6, 7]])
    model = get_peft_model(tiny.model(), config())
    model.add_adapter("second", config())
    model.get_base_model().lm_head.modules_to_save["second"].weight.mul_(2)
    with model.disable_adapter():
        found = [(compat.adapter_selector(model), model(ids).logits)]
    for name in ("default", "second"):
        model.set_adapter(name)
        found.append((compat.adapter_selector(model), model(ids).logits))
    for select, logits in found:
        assert not torch.equal(model(ids).logits, logits)
        select()
        assert torch.equal(model(ids).logits, logits)


def test_pattern_value():
    patterns = {"q_proj": 2, r"layers\.1\.mlp\..*": 3, "proj": 5}
    config = LoraConfig(r=4, target_modules="all-linear", rank_pattern=patterns)
    layers = get_peft_model(tiny.model(), config).get_base_model().named_modules()
    ranks = {name: len(layer.lora_A["default"].weight) for name, layer in layers if hasattr(layer, "lora_A")}
    assert {name: compat.pattern_value(patterns, name, 4) for name in ranks} == ranks
    assert set(ranks.values()) == {2, 3, 4}


# bitsandbytes


def test_keep_trainable(tiny_model):
    layer = quantized_layer(tiny_model, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert layer.weight.module is layer
    assert "support_avx512bf16_for_cpu" in vars(layer)
    layer.support_avx512bf16_for_cpu = True  # as on a CPU that has it
    compat.keep_trainable(layer)
    stored = layer.weight.data.clone()
    x = torch.randn(3, 64)
    with torch.no_grad():
        layer(x)
    assert layer.weight.data.equal(stored)
    (gradient,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
    weight = tiny.model().model.layers[0].mlp.up_proj.weight.detach()
    assert plain.distance({0: gradient[0]}, {0: weight.sum(0)}) < 0.15
    assert not any(value is layer for value in vars(layer.weight).values())


def test_quantized_scales(tiny_model):
    weight = quantized_layer(tiny_model, load_in_4bit=True).weight
    [scales] = compat.quantized_scales(weight)
    assert scales.numel() * 64 == weight.numel() * 2
    assert compat.quantized_scales(nn.Linear(4, 4).weight) == []


@pytest.mark.parametrize("away", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("bits", [4, 8])
def test_move_weight(bits, away, tiny_model):
    weight = quantized_layer(tiny_model, **{f"load_in_{bits}bit": True}).weight
    for device in map(torch.device, (away, "cpu")):
        compat.move_weight(weight, device)
        parts = [weight.quant_state.absmax] if bits == 4 else [weight.SCB, weight.CB]
        assert {one.device for one in (weight, *parts)} == {device}


def test_int8_row_scales(tiny_model):
    layer = quantized_layer(tiny_model, load_in_8bit=True, llm_int8_threshold=0.0)
    weight = tiny.model().model.layers[0].mlp.up_proj.weight.detach()
    assert plain.distance({0: layer.weight.data * compat.int8_row_scales(layer)[:, None]}, {0: weight}) < 0.01


@pytest.mark.parametrize("library", ["torch", "transformers", "peft", "bitsandbytes"])
def test_a_library_whose_private_parts_are_used_has_an_upper_bound(library):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
    (wanted,) = [one for one in map(Requirement, project["project"]["dependencies"]) if one.name == library]
    assert "999" not in wanted.specifier
    assert wanted.specifier.contains(version(library), prereleases=True)


def test_softmax_backward():
    x, grad = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    y = x.softmax(-1)
    torch.testing.assert_close(compat.softmax_backward(grad, y), torch.autograd.grad(y, x, grad)[0])


def test_fp8_matmul():
    a, b = torch.randn(2, 16, 32).to(torch.float8_e4m3fn)
    found = compat.fp8_matmul(a, b.T, torch.tensor(0.25), torch.float32)
    torch.testing.assert_close(found, 0.25 * a.float() @ b.float().T)
