"""Writes v1-multimodal.* beside it: runs on multimodal checkpoints, which commit f3de32d loaded as text-only classes.

Run it as `make_fixtures.py` is run, with tests/today.py copied along.
"""

import shutil
from pathlib import Path

import torch

from studio import jobs
from tests import tiny, today
from tests.release import make_fixtures, stored
from tests.release.make_fixtures import PROJECT, RUNS, config, curves, undone, write_data
from tests.release.support import load, logprobs, stopping_at

SMALL = {"hidden_size": 32, "linear_num_value_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
BASES = {
    "qwen3.5": {"intermediate_size": 32},
    "qwen3.5-moe": {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "qwen4": {"intermediate_size": 32},
}
UNTAUGHT = "qwen3.5-moe"  # It has not learnt the end of a turn, so its runs train that token's embeddings.
STOPPED = {
    "qwen3.5": ("qwen3.5", {}),
    "qwen3.5-qlora": ("qwen3.5", {"tuning.base_bits": 4}),
    "qwen3.5-full": ("qwen3.5", {"tuning.kind": "full", "training.learning_rate": 2e-3}),
    "qwen3.5-moe": ("qwen3.5-moe", {}),
    "qwen4-dora": ("qwen4", {"tuning.kind": "dora"}),
}


def write_base(name):
    model = today.model(name, **SMALL, **BASES[name])
    for weight in model.model.visual.parameters():
        torch.nn.init.constant_(weight, 0.5)  # So that it takes no room in the archive.
    if name == UNTAUGHT:
        model.generation_config.eos_token_id = 0
    model.bfloat16().save_pretrained(PROJECT / name)
    tiny.tokenizer().save_pretrained(PROJECT / name)


def write_all():
    for name in BASES:
        write_base(name)
    write_data()
    results = {}
    for name, (base, changes) in STOPPED.items():
        settings = config(name, {"model": str(PROJECT / base), "training.max_steps": 4, **changes})
        jobs.train(settings, stopping_at(2))
        (weights,) = (RUNS / name).glob("checkpoints/step-*")
        model = load(weights) if name.endswith("full") else load(PROJECT / base, weights)
        with undone():
            shutil.rmtree(RUNS / name)
            unbroken = curves(jobs.train(settings).run_dir)
        results[name] = {"base": base, "logprobs": logprobs(model), "unbroken": unbroken}
    shutil.rmtree(Path(stored.ROOT, "home"))
    make_fixtures.write_archive(stored.MULTIMODAL)
    make_fixtures.write_json(stored.MULTIMODAL_RESULTS, results)


if __name__ == "__main__":
    make_fixtures.main(write_all)
