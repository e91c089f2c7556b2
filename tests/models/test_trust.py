"""Only this user's own choice lets a model's code run."""

import io
import json
import shutil

import pytest
import torch
from safetensors.torch import load

from studio.jobs import queue
from tests import tiny
from tests.commands import whetstone
from tests.training.runs import stopping_at, train

CODE = """
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"

    def __init__(self, **settings):
        open({mark!r}, "w").close()
        super().__init__(**settings)


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """A file that the model's own code creates."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    return tmp_path / "the-code-ran"


@pytest.fixture
def base(tmp_path, mark):
    """transformers remembers a class by its names, so each test has its own."""
    folder = tiny.save(tmp_path / f"base-{tmp_path.name}")
    kind = f"own-{tmp_path.name}"
    (folder / "own.py").write_text(CODE.format(mark=str(mark)).replace('"own"', repr(kind)), encoding="utf-8")
    config = json.loads((folder / "config.json").read_bytes())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": kind, "auto_map": classes}), encoding="utf-8"
    )
    return folder


@pytest.fixture
def run(base, mark, run_config, tmp_path):
    folder = train(
        run_config, tmp_path / "run", {"model": str(base), "trust_remote_code": True}, stopping_at(2)
    )
    mark.unlink()
    return folder


def test_a_received_run_cannot_allow_its_own_code(run, base, mark, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WHETSTONE_HOME", str(tmp_path / "another-user"))
    out = ["--out", tmp_path / "out"]
    for command in (
        ["eval", run],
        ["resume", run],
        ["plan", run / "run.toml"],
        ["chat", run, "--prompt", "Hi"],
        ["export", run, "--format", "adapter", *out],
        ["prune", run, "--method", "magnitude", *out],
        ["merge", run, run, "--method", "linear", *out],
    ):
        code, said = whetstone(capsys, *command)
        assert (code, mark.exists()) == (2, False), command
        assert "--trust-remote-code" in said and "not if the file lies in a run's" in said
        assert f"{base} needs to run" in said and "Warning" not in said, command
    for command in (["eval", run], ["plan", run / "run.toml"], ["resume", run]):
        assert whetstone(capsys, *command, "--trust-remote-code")[0] == 0
        mark.unlink()


def test_a_users_own_run_goes_on_with_the_code_that_they_allowed_and_no_other(run, base, mark, capsys):
    assert whetstone(capsys, "eval", run)[0] == 0
    mark.unlink()
    code = (base / "own.py").read_text(encoding="utf-8")
    (base / "own.py").write_text(code + "# changed", encoding="utf-8")
    assert (whetstone(capsys, "resume", run)[0], mark.exists()) == (2, False)
    (base / "own.py").write_text(code, encoding="utf-8")
    assert (whetstone(capsys, "resume", run)[0], mark.exists()) == (0, True)


def test_a_run_file_counts_unless_it_came_in_a_models_folder(base, mark, run_config, tmp_path, capsys):
    config = run_config({"model": str(base), "trust_remote_code": True})
    config.save(base / "recover-sft.toml")
    assert (whetstone(capsys, "train", base / "recover-sft.toml")[0], mark.exists()) == (2, False)
    config.save(tmp_path / "mine.toml")
    assert (whetstone(capsys, "train", tmp_path / "mine.toml")[0], mark.exists()) == (0, True)


@pytest.fixture
def received(base, run_config, tmp_path):
    """A run file that came beside its model."""
    run_config({"model": str(base), "trust_remote_code": True}).save(tmp_path / "received.toml")
    return tmp_path / "received.toml"


def type_in(monkeypatch, text):
    terminal = io.StringIO(text)
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)


def test_a_terminal_is_asked_about_code_that_only_a_file_allows(received, base, mark, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for command in (["plan"], ["train"], ["data"], ["models", "--run"], ["queue", "add"]):
        type_in(monkeypatch, "\n")
        said = whetstone(capsys, *command, received)[1]
        assert f"code of {base}." in said and "[y/N]" in said and not mark.exists(), command
    assert not queue.items()[0].settings.get("trust_remote_code")
    assert "[y/N]" not in whetstone(capsys, "plan", received, "--trust-remote-code")[1]
    mark.unlink()
    type_in(monkeypatch, "y\n")
    assert (whetstone(capsys, "plan", received)[0], mark.exists()) == (0, True)
    code, said = whetstone(capsys, "plan", received)
    assert code == 0 and "[y/N]" not in said


def test_a_script_is_warned_and_a_look_leaves_no_permission(received, base, mark, home, capsys):
    for command in ("plan", "data"):
        code, said = whetstone(capsys, command, received)
        assert code == 0 and f"Running the Python code of {base}, because {received} sets" in said
    assert mark.exists() and not (home / "config" / "trusted-code").exists()


@pytest.mark.parametrize(
    "pointer", [{"auto_map": {"AutoModel": "acme/code--own.Model"}}, {"attn_implementation": "acme/code"}]
)
def test_the_question_names_code_in_another_repository(pointer, run_config, tmp_path, monkeypatch, capsys):
    folder = tiny.save(tmp_path / "model")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | pointer), encoding="utf-8")
    run_config({"model": str(folder), "trust_remote_code": True}).save(tmp_path / "run.toml")
    type_in(monkeypatch, "n\n")
    assert f"{folder} and acme/code." in whetstone(capsys, "queue", "add", tmp_path / "run.toml")[1]


@pytest.mark.parametrize("named_in", ["index", "config"])
def test_no_pickle_is_loaded(named_in, tmp_path, monkeypatch, capsys):
    folder = tiny.save(tmp_path / "model")
    weights = load((folder / "model.safetensors").read_bytes())  # Windows deletes no mapped file.
    torch.save(weights, folder / "adapter_model.bin")
    if named_in == "index":
        (folder / "model.safetensors").unlink()
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "adapter_model.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    else:
        config = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_text(
            json.dumps(config | {"transformers_weights": "adapter_model.bin"}), encoding="utf-8"
        )
    unpickled, unpickle = [], torch.load
    monkeypatch.setattr(
        torch, "load", lambda *args, **options: unpickled.append(args) or unpickle(*args, **options)
    )
    code, said = whetstone(capsys, "chat", folder, "--prompt", "Hi", "--max-tokens", 1)
    assert unpickled == []
    assert (code, "can run code" in said) == ((2, True) if named_in == "index" else (0, False))


def test_a_config_cannot_name_a_kernel_to_download(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder = tiny.save(tmp_path / "model")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(
        json.dumps(config | {"attn_implementation": "acme/kernel"}), encoding="utf-8"
    )
    assert whetstone(capsys, "chat", folder, "--prompt", "Hi", "--max-tokens", 1)[0] == 0


def test_an_adapter_cannot_name_a_module_to_import(run_config, mark, tmp_path, monkeypatch, capsys):
    adapter = shutil.copytree(train(run_config, tmp_path / "run") / "final", tmp_path / "adapter")
    (tmp_path / "planted.py").write_text(f"open({str(mark)!r}, 'w').close()", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    config |= {"megatron_config": {"size": 1}, "megatron_core": "planted"}
    (adapter / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    assert (whetstone(capsys, "chat", adapter, "--prompt", "Hi")[0], mark.exists()) == (2, False)
