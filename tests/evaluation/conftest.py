import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, tiny_model):
    """Two adapters of the tiny model, made by PEFT alone: a LoRA, and a DoRA on other layers."""
    folders = []
    for seed, options in enumerate(
        [{"target_modules": "all-linear"}, {"target_modules": ["v_proj"], "use_dora": True}]
    ):
        torch.manual_seed(seed)
        config = LoraConfig(r=4, lora_alpha=16, init_lora_weights=False, task_type="CAUSAL_LM", **options)
        folders.append(tmp_path_factory.mktemp("adapters") / f"adapter-{seed}")
        get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config).save_pretrained(folders[-1])
    return folders
