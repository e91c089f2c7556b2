"""Whole runs against independent references."""

import math

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from studio.config import TrainingConfig
from studio.engine.train.objectives.dpo import dpo_loss
from studio.engine.train.objectives.orpo import log_odds
from studio.planning.schedule import Order, rate_factor
from tests import tiny
from tests.engine import plain
from tests.training.runs import column, train, weights

WHOLE_BATCHES = {
    "data.validation_split": 0,
    "training.batch_size": 24,
    "training.schedule": "constant",
    "training.warmup": 0,
}


def answer_logprobs(model, tokenizer, prompt, answer):
    """From the template's text alone, without Whetstone's encoder."""
    start = tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
    ids = torch.tensor([start + tokenizer.encode(f"{answer}<|im_end|>")])
    logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return logprobs[len(start) - 1 :, 0]


def sft(score, _):
    return -torch.cat([score(row["prompt"], row["completion"]) for row in tiny.questions()]).mean()


def dpo(score, reference):
    def gain(row, side):
        return score(row["prompt"], row[side]).sum() - reference(row["prompt"], row[side]).sum().detach()

    return torch.stack(
        [-F.logsigmoid(0.1 * (gain(r, "chosen") - gain(r, "rejected"))) for r in tiny.pairs()]
    ).mean()


def orpo(score, _):
    def loss(row):
        c, r = (score(row["prompt"], row[side]).mean().exp() for side in ("chosen", "rejected"))
        return -c.log() - 0.1 * torch.sigmoid((c / (1 - c)).log() - (r / (1 - r)).log()).log()

    return torch.stack([loss(row) for row in tiny.pairs()]).mean()


@pytest.mark.parametrize("formula", [sft, dpo, orpo])
def test_a_run_that_continues_an_adapter_equals_a_textbook_loop(formula, run_config, tmp_path, tiny_model):
    first = train(run_config, tmp_path / "first", {"training.max_steps": 2})
    changes = WHOLE_BATCHES | {
        "model": str(first),
        "objective.kind": formula.__name__,
        "training.max_steps": 3,
    }
    run = train(run_config, tmp_path / "second", changes | {"training.max_grad_norm": 0.3})

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    model, start = (
        PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(tiny_model), first / "final", is_trainable=True
        )
        for _ in range(2)
    )
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer, losses, norms = torch.optim.AdamW(trained, 5e-3, weight_decay=0.01), [], []
    for _ in range(3):
        loss = formula(
            lambda *a: answer_logprobs(model, tokenizer, *a), lambda *a: answer_logprobs(start, tokenizer, *a)
        )
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 0.3).item())
        optimizer.step()
    assert column(run) == pytest.approx(losses, rel=1e-4)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-3)
    expected = {
        name.replace(".default", ""): p.detach() for name, p in model.named_parameters() if p.requires_grad
    }
    assert plain.distance(weights(run / "final"), expected) < 1e-3
    if formula is dpo:
        assert column(run)[0] == pytest.approx(math.log(2), abs=1e-6)
        assert column(run, "reward_accuracy")[-1] > 0.9
        assert column(run, "reward_margin")[-1] > 0


def test_dpo_equals_trl(run_config, tmp_path, tiny_model):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    changes = {
        "objective.kind": "dpo",
        "tuning.kind": "full",
        "training.learning_rate": 1e-4,
        "training.max_steps": 3,
    }
    # TRL also trains on what follows the end of a turn, so this template has nothing there.
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    tokenizer.save_pretrained(tiny.save(tmp_path / "model"))
    run = train(
        run_config,
        tmp_path / "run",
        WHOLE_BATCHES | changes | {"model": str(tmp_path / "model"), "training.weight_decay": 0},
    )

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    pairs = [
        {key: [{"role": roles[key], "content": text}] for key, text in row.items()} for row in tiny.pairs()
    ]
    arguments = DPOConfig(
        str(tmp_path / "trl"),
        per_device_train_batch_size=24,
        max_steps=3,
        learning_rate=1e-4,
        logging_steps=1,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
    )
    model, reference = (AutoModelForCausalLM.from_pretrained(tiny_model) for _ in range(2))
    trainer = DPOTrainer(
        model, reference, args=arguments, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
    )
    trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    assert column(run) == pytest.approx([log["loss"] for log in logs], rel=1e-3)
    assert column(run, "reward_margin") == pytest.approx(
        [log["rewards/margins"] for log in logs], rel=1e-3, abs=1e-5
    )


@pytest.mark.parametrize("kind", ["sft", "dpo", "orpo"])
def test_how_a_step_is_split_changes_nothing(kind, run_config, tmp_path):
    # 19 examples in batches of 8: the third step is the epoch's short one.
    changes = {"objective.kind": kind, "training.batch_size": 8}
    whole, split = (
        train(run_config, tmp_path / str(size), changes | {"training.micro_batch_tokens": size})
        for size in (10_000, 70)
    )
    for key in ("loss", "grad_norm", "eval_loss", "tokens"):
        assert column(split, key) == pytest.approx(column(whole, key), rel=1e-3)
    assert plain.distance(weights(split / "final"), weights(whole / "final")) < 1e-3


@pytest.mark.parametrize("objective", ["sft", "dpo", "orpo"])
@pytest.mark.parametrize(
    ("kind", "bits"), [("full", 16), *((k, b) for k in ("lora", "dora") for b in (16, 8, 4))]
)
def test_every_combination_trains(objective, kind, bits, run_config, tmp_path):
    changes = {
        "objective.kind": objective,
        "tuning.kind": kind,
        "tuning.base_bits": bits,
        "training.eval_every": 4,
    }
    before, after = column(train(run_config, tmp_path / "run", changes), "eval_loss")
    assert after < before - 0.01


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(precision, kind, run_config, tmp_path):
    changes = {"tuning.kind": kind, "training.learning_rate": 1e-3, "data.validation_split": 0}
    exact, mixed = (
        train(run_config, tmp_path / p, changes | {"training.precision": p}) for p in ("fp32", precision)
    )
    assert column(mixed) == pytest.approx(column(exact), rel=0.02)
    assert column(mixed, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.05)
    assert {tensor.dtype for tensor in weights(mixed / "final").values()} == {torch.float32}


def test_orpo_is_finite_when_an_answer_is_certain():
    logprob = torch.tensor([0.0, -1e-12, -0.5], requires_grad=True)
    odds = log_odds(logprob)
    odds.sum().backward()
    assert odds.isfinite().all() and logprob.grad.isfinite().all()
    assert odds[2].item() == pytest.approx(math.log(math.exp(-0.5) / (1 - math.exp(-0.5))))


def test_label_smoothing_mixes_in_the_reversed_pair():
    p = 1 / (1 + math.exp(-1.5))
    assert dpo_loss(torch.tensor(1.5), 0.2).item() == pytest.approx(
        -0.8 * math.log(p) - 0.2 * math.log(1 - p)
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("constant", "constant_with_warmup"),
        ("linear", "linear"),
        ("cosine", "cosine"),
        ("cosine_restarts", "cosine_with_restarts"),
    ],
)
def test_schedules_equal_those_of_transformers_without_their_idle_first_step(ours, theirs):
    extra = {"num_cycles": 3} if ours == "cosine_restarts" else None
    [factor] = get_scheduler(theirs, torch.optim.SGD([torch.zeros(1)]), 4, 41, extra).lr_lambdas
    found = [rate_factor(TrainingConfig(schedule=ours, warmup=4), step, 41) for step in range(1, 42)]
    assert found == pytest.approx([0.25, 0.5, 0.75, 1.0] + [factor(n) for n in range(4, 41)])
    assert rate_factor(TrainingConfig(schedule=ours, warmup=0.1), 1, 30) == pytest.approx(1 / 3)


def test_each_epoch_uses_every_example_once_in_a_new_order():
    order = Order(10, TrainingConfig(batch_size=4, epochs=2))
    epochs = [[key for step in steps for key in order.keys(step)] for steps in ((1, 2, 3), (4, 5, 6))]
    assert order.total_steps == 6
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0] != epochs[1]
