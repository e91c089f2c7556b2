"""Takes a checkpoint through the product, and asks transformers and PEFT what should have come out."""

import json

import torch
from peft import PeftModel
from safetensors import safe_open
from transformers import AutoTokenizer

from studio import jobs
from studio.config import ChatConfig, SamplingConfig
from studio.engine import hardware
from studio.engine.model import loader
from studio.events import Monitor
from studio.models import lookup
from tests import tiny, today

ROWS = tiny.questions(4)
_QUESTION = [{"role": "user", "content": ROWS[1]["prompt"]}]
_ANSWER_TOKENS = 3


def train(run_config, base, changes=None):
    """Two steps, each on all of `ROWS`. Returns the run's folder."""
    settings = {
        "model": str(base),
        "data.path": str(tiny.write_jsonl(base.parent / "rows.jsonl", ROWS)),
        "data.validation_split": 0,
        "training.max_steps": 2,
        "training.warmup": 0,
        "evaluation.samples": 0,
    }
    return jobs.train(run_config(settings | (changes or {}))).run_dir


def published(family, folder, adapter=None, **options):
    """In the class that the family's makers publish, with nothing missing or left over."""
    model, report = today.published_class(family).from_pretrained(
        folder, **{"dtype": torch.float32, "output_loading_info": True} | options
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def _tokenizer(model):
    """For some families, transformers puts a tokenizer class of its own around the files."""
    return AutoTokenizer.from_pretrained(model.name_or_path)


def _ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@torch.no_grad()
def loss(model):
    """The mean over the answers' tokens, an example at a time."""
    tokenizer = _tokenizer(model)
    losses = []
    for row in ROWS:
        question = [{"role": "user", "content": row["prompt"]}]
        start = len(_ids(tokenizer, question, add_generation_prompt=True))
        ids = _ids(tokenizer, [*question, {"role": "assistant", "content": row["completion"]}])
        ids = torch.tensor(
            ids[:-1], device=model.device
        )  # The line break after the end of the turn is not learnt.
        logits = model(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), ids[start:], reduction="none"))
    return torch.cat(losses).mean().item()


@torch.no_grad()
def greedy(model):
    """Without a cache."""
    tokenizer = _tokenizer(model)
    ids = _ids(tokenizer, _QUESTION, add_generation_prompt=True)
    answer = []
    while len(answer) < _ANSWER_TOKENS and tokenizer.eos_token_id not in answer:
        answer.append(
            int(model(input_ids=torch.tensor([ids + answer]), use_cache=False).logits[0, -1].argmax())
        )
    return tokenizer.decode(answer, skip_special_tokens=True)


@torch.no_grad()
def nearly_greedy(run, slack=0.1):
    """In fp32 on the CPU, the answers whose every logit is within `slack` of the top. 16 bits can turn such a tie.

    They can turn a router's too, which moves the logits further. So the embeddings also vary by as much as bf16 rounds.
    """
    trained = lookup.resolve(str(run), Monitor())
    model = loader.load(trained, hardware.CPU, torch.float32, Monitor())
    encoder = loader.load_encoder(trained, 512)
    prompt = encoder.prompt_ids(_QUESTION)
    torch.manual_seed(0)
    model.get_input_embeddings().register_forward_hook(lambda _, __, x: x * (1 + torch.randn_like(x) / 128))

    def answers(ids):
        if len(ids) == _ANSWER_TOKENS or set(ids) & set(encoder.stop_ids):
            return {encoder.tokenizer.decode(ids, skip_special_tokens=True)}
        logits = model(input_ids=torch.tensor([prompt + ids] * 16), use_cache=False).logits[:, -1]
        near = (logits >= logits.amax(1, keepdim=True) - slack).any(0).nonzero()[:, 0].tolist()
        return set().union(*(answers([*ids, token]) for token in near))

    return answers([])


def chat(source, device="cpu"):
    with jobs.Chat(ChatConfig(sources=[str(source)], device=device)) as session:
        (answer,) = session.reply(_QUESTION, SamplingConfig(temperature=0, max_tokens=_ANSWER_TOKENS))
    return answer.text


def tensors(folder):
    found = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    return found


def config(folder):
    return json.loads((folder / "config.json").read_text(encoding="utf-8"))


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config(folder) | changes), encoding="utf-8")
