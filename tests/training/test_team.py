"""Two gloo processes on loopback."""

import subprocess
import sys

import pytest

from studio import jobs
from studio.events import Monitor, Step
from studio.jobs.launch import run_team
from tests.engine import plain
from tests.training.runs import column, train, weights

# The epoch's last batch has one example, so one process has nothing to do.
SETTINGS = {
    "training.batch_size": 6,
    "training.max_steps": 6,
    "training.micro_batch_tokens": 120,
    "evaluation.samples": 0,
}


def assert_close_runs(found, expected):
    for key in ("loss", "grad_norm", "eval_loss", "tokens"):
        assert column(found, key) == pytest.approx(column(expected, key), rel=2e-3)
    assert plain.distance(weights(found / "final"), weights(expected / "final")) < 2e-3


@pytest.mark.parametrize(
    ("sharding", "changes"), [(False, {"objective.kind": "dpo"}), (True, {"tuning.kind": "full"})]
)
def test_two_processes_give_the_run_of_one_and_resume_on_one(sharding, changes, run_config, tmp_path):
    changes = SETTINGS | changes | {"training.learning_rate": 1e-3, "training.max_steps": 12}
    alone = train(run_config, tmp_path / "alone", changes)
    monitor = Monitor(lambda event: isinstance(event, Step) and event.step == 4 and monitor.cancel())
    result = run_team(["cpu", "cpu"], run_config(changes | {"training.sharding": sharding}), monitor)
    assert result.step >= 4
    assert jobs.resume(result.run_dir).state == "finished"
    assert_close_runs(result.run_dir, alone)


def test_torchrun_trains_a_sharded_adapter(run_config, tmp_path):
    changes = SETTINGS | {"training.gradient_checkpointing": True}
    alone = train(run_config, tmp_path / "alone", changes)
    run_config(changes | {"training.sharding": True}).save(tmp_path / "team.toml")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    command = [
        *launcher,
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "studio",
        "train",
        tmp_path / "team.toml",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "FSDP" in done.stderr
    assert done.stdout.count("Finished at step 6") == 1
    assert_close_runs(tmp_path / "run", alone)
