"""Whether a base model learns to end its answers under LoRA.

    python benchmarks/stopping.py

It trains SmolLM2-135M, which has no chat template, on the bundled sample, and asks it new questions.
Then it does so again with ChatML, whose end-of-turn token the base has never been trained on.
"""

import tempfile
from pathlib import Path

from studio import jobs, paths
from studio.config import RunConfig
from studio.config.chat import ChatConfig, SamplingConfig
from studio.events import Monitor
from studio.models.lookup import resolve

BASE = "HuggingFaceTB/SmolLM2-135M"
TOPICS = (
    "a violin",
    "a volcano",
    "a bicycle",
    "a library",
    "a penguin",
    "a lighthouse",
    "a compass",
    "a tulip",
)
MOST_TOKENS = 64


def ended(source: str) -> int:
    with jobs.Chat(ChatConfig(sources=[source], device="cpu")) as chat:
        sampling = SamplingConfig(temperature=0, max_tokens=MOST_TOKENS)
        answers = [
            chat.reply([{"role": "user", "content": f"What is {topic}?"}], sampling)[0] for topic in TOPICS
        ]
    print(*(f"  {answer.tokens:3} {answer.text[:90]!r}" for answer in answers), sep="\n")
    return sum(answer.ending == "stop" for answer in answers)


def ended_after_tuning(tokenizer: str | None) -> int:
    with tempfile.TemporaryDirectory() as folder:
        config = RunConfig.parse(
            {
                "model": BASE,
                "tokenizer": tokenizer,
                "device": "cpu",
                "output_dir": str(Path(folder, "run")),
                "data": {"path": str(paths.resource("samples", "sft.jsonl")), "validation_split": 0},
                "training": {"max_steps": 20, "batch_size": 4, "learning_rate": 1e-3},
                "evaluation": {"verdict": False, "samples": 0},
            }
        )
        return ended(str(jobs.train(config).run_dir))


def main() -> None:
    print(f"Untuned: {ended(BASE)} of {len(TOPICS)} answers end within {MOST_TOKENS} tokens", flush=True)
    print(f"Tuned with the plain template: {ended_after_tuning(None)}", flush=True)
    chatml = resolve(f"{BASE}-Instruct", Monitor(), weights=False).tokenizer_folder
    print(f"Tuned with ChatML: {ended_after_tuning(str(chatml))}")


if __name__ == "__main__":
    main()
