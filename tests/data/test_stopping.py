import pytest

from studio import jobs, paths
from studio.config.chat import ChatConfig, SamplingConfig

BASE = "HuggingFaceTB/SmolLM2-135M"


def ending(source):
    with jobs.Chat(ChatConfig(sources=[source], device="cpu")) as chat:
        question = [{"role": "user", "content": "What is a violin?"}]
        return chat.reply(question, SamplingConfig(temperature=0, max_tokens=48))[0].ending


@pytest.mark.real
def test_a_base_model_tuned_with_lora_ends_its_answers(run_config):
    config = run_config(
        {
            "model": BASE,
            "data.path": str(paths.resource("samples", "sft.jsonl")),
            "data.validation_split": 0,
            "tuning.rank": 16,
            "training.max_steps": 10,
            "training.batch_size": 2,
            "training.learning_rate": 1e-3,
            "evaluation.samples": 0,
        }
    )
    assert (ending(BASE), ending(str(jobs.train(config).run_dir))) == ("length", "stop")
