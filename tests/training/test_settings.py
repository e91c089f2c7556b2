"""Run files, the device list and the command line's manners."""

import io
import json
import signal
from types import SimpleNamespace

import pynvml
import pytest

from studio import devices
from studio.cli.console import Console
from studio.cli.main import main
from studio.config import RunConfig
from studio.events import Progress, Step
from studio.runs.folder import RunFolder

SMALLEST = 'model = "acme/model"\n[data]\npath = "data/rows.csv"\n'


def test_a_run_file_needs_little_and_round_trips(tmp_path):
    (tmp_path / "run.toml").write_bytes(b"\xef\xbb\xbf" + SMALLEST.replace("\n", "\r\n").encode())
    config = RunConfig.load(tmp_path / "run.toml")
    assert (config.model, config.data.path) == ("acme/model", str(tmp_path / "data/rows.csv"))
    config = config.changed({"objective.kind": "DPO", "tuning.targets": "q_proj, v_proj", "device": "GPU:1"})
    assert (config.objective.kind, config.tuning.targets, config.device) == (
        "dpo",
        ["q_proj", "v_proj"],
        "cuda:1",
    )
    config.save(tmp_path / "copy.toml")
    assert RunConfig.load(tmp_path / "copy.toml").model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALLEST + "[training]\nlearning_rat = 1e-4", "Did you mean training.learning_rate?"),
        (SMALLEST + "epochs = 2", "Did you mean training.epochs?"),
        (SMALLEST + "[training]\nbatch_size = 0", "training.batch_size cannot be 0"),
        (SMALLEST + "[training]\nwarmup = 2.5", "whole number of steps"),
        (SMALLEST + "[tuning]\nkind = 'full'\nbase_bits = 4", "cannot be trained"),
        ('model = "m"', "data.path is missing"),
        ('model = "C:\\models\\x"', "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("format_version = 3\n" + SMALLEST, "Update Whetstone"),
        ("device = 'cuda:77'\n" + SMALLEST, "cuda:77 cannot be used"),
    ],
    ids=range(10),
)
def test_a_bad_run_file_exits_2_with_its_cause(text, message, tmp_path, capsys):
    (tmp_path / "run.toml").write_text(text, encoding="utf-8")
    assert main(["train", str(tmp_path / "run.toml")]) == 2
    out, err = capsys.readouterr()
    assert message in err and not out


def test_ctrl_c_saves_a_checkpoint_that_resume_continues(run_config, tmp_path, monkeypatch, capsys):
    run_config().save(tmp_path / "run.toml")
    monkeypatch.setattr(
        Console,
        "show",
        lambda _, e: isinstance(e, Step) and e.step == 2 and signal.raise_signal(signal.SIGINT),
    )
    main(["train", str(tmp_path / "run.toml")])
    assert "Stopped at step 2" in capsys.readouterr().out
    assert RunFolder(tmp_path / "run").checkpoints()[-1].name == "step-2"
    assert main(["resume", str(tmp_path / "run")]) == 0
    assert "Finished at step 4" in capsys.readouterr().out


def test_gpus_are_listed_in_cudas_order_with_the_reason_they_cannot_be_used(monkeypatch, capsys):
    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetCudaDriverVersion": lambda: 13_000,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda index: f"GPU-{index}",
        "nvmlDeviceGetName": lambda index: f"Card {index}",
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(total=(8 + index) << 30, free=1 << 30),
        "nvmlDeviceGetCudaComputeCapability": lambda _: (8, 6),
        "nvmlDeviceGetMaxClockInfo": lambda *_: 1500,
        "nvmlDeviceGetNumGpuCores": lambda _: 4000,
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(devices, "_torch_build", lambda _: None)
    monkeypatch.setattr(devices, "driver_spills", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert main(["devices", "--json"]) == 0
    cpu, *_, gpu = json.loads(capsys.readouterr().out)
    assert "MB RAM" in cpu["label"]
    assert (gpu["id"], gpu["label"], gpu["free_bytes"]) == ("cuda:0", "GPU:0 (Card 1, 9216 MB VRAM)", 1 << 30)
    assert not gpu["usable"] and "no CUDA support" in gpu["note"]


@pytest.mark.parametrize(
    ("build", "driver", "capability", "words"),
    [
        ("13.0", 12, (8, 6), "Update the NVIDIA driver"),
        ("13.0", 13, (6, 1), "too old"),
        ("12.6", 13, (12, 0), "too new"),
    ],
)
def test_a_torch_that_does_not_suit_the_card_is_explained(build, driver, capability, words):
    assert words in devices.nvidia_problem(build, driver, capability)
    assert devices.nvidia_problem("12.8", 13, capability) == ""


def test_a_result_never_begins_on_the_line_of_a_progress_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdout", terminal)
    monkeypatch.setattr("sys.stderr", terminal)
    with Console() as console:
        console.show(Progress("Checking"))
        print("ok")
    assert "Checking..." in terminal.getvalue() and terminal.getvalue().endswith("\rok\n")
