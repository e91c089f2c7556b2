"""Drives Whetstone as a script would, and reads its files with other libraries."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from studio.cli.main import main
from studio.events import Monitor, Step
from tests import tiny
from tests.release.stored import PROBE


def whetstone(*arguments, status=0):
    """Runs a command. Returns its standard output, or its standard error when it is meant to fail."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:  # argparse's way out
            code = stop.code
    printed, complaint = (stream.buffer.getvalue().decode() for stream in (out, err))
    assert code == status, printed + complaint
    return complaint if status else printed


def whetstone_json(*arguments):
    return json.loads(whetstone(*arguments, "--json"))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def column(run, key="loss"):
    rows = map(json.loads, (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [row[key] for row in rows if key in row]


def stopping_at(step):
    def listen(event):
        if isinstance(event, Step) and event.step == step:
            monitor.cancel()

    monitor = Monitor(listen)
    return monitor


def load(path, adapter=None):
    """A model folder or a GGUF file as transformers reads it, with an adapter as PEFT reads it."""
    folder, options = (path.parent, {"gguf_file": path.name}) if path.is_file() else (path, {})
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


@torch.no_grad()
def logprobs(model):
    """Of each token of the probe after the first."""
    ids = torch.tensor(tiny.tokenizer()(PROBE)["input_ids"])
    scores = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
    return scores.gather(-1, ids[1:, None])[:, 0].tolist()


def block_matrices(model):
    return {name: weight for name, weight in model.state_dict().items() if name.endswith("proj.weight")}


def share_of_zeros(model):
    return (
        torch.cat([weight.flatten() == 0 for weight in block_matrices(model).values()]).float().mean().item()
    )
