"""One trainer's turn in speed.py. The clock for training starts when its model is loaded."""

import json
import math
import os
import statistics
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TARGETS += ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]  # Qwen3.5
TARGETS += ["per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"]  # Gemma 4


def figures(
    began: float, halfway: float, ended: float, peak: int, trained: int, first_loss: float, mean_loss: float
) -> dict:
    return {
        "training_s": ended - began,
        "second_half_s": ended - halfway,
        "peak_bytes": peak,
        "trained": trained,
        "losses": [first_loss, mean_loss],
    }


def go_bare() -> None:
    """Leaves the engine and the planner only the kernels that Windows has at worst."""
    import torch

    from studio.engine.model import routing
    from studio.planning import kernels

    os.environ["WHETSTONE_TRITON"] = "0"
    torch.backends.cuda.is_flash_attention_available = lambda: False
    torch.backends.cuda.enable_flash_sdp(False)
    routing.sys = kernels.sys = SimpleNamespace(platform="win32")


def whetstone(folder: Path, option: str) -> dict:
    from studio import jobs
    from studio.config import RunConfig
    from studio.events import Log, Monitor, Step
    from studio.models import targets
    from studio.models.source import tensor_shapes

    if option != "shared":
        targets.active_experts = lambda _: 1
    if option == "bare":
        go_bare()
    steps, times = [], []

    def listen(event: object) -> None:
        if isinstance(event, Step):
            steps.append(event)
        if isinstance(event, Step) or (isinstance(event, Log) and event.text.startswith("Training ")):
            times.append(time.monotonic())

    run = Path(os.environ["WHETSTONE_HOME"], "run")
    changes = {"training.fused": option != "plain", "output_dir": str(run)}
    if option == "fp8":
        changes["training.precision"] = "fp8"
    jobs.train(RunConfig.load(folder / "run.toml").changed(changes), Monitor(listen))
    trained = sum(map(math.prod, tensor_shapes(run / "final/adapter_model.safetensors").values()))
    peak, losses = max(step.memory_bytes for step in steps), [step.loss for step in steps]
    return figures(
        times[0], times[len(steps) // 2], times[-1], peak, trained, losses[0], statistics.mean(losses)
    )


def offer_unsloth_its_fast_attention() -> None:
    """Unsloth is four times slower unless `varlen_attn` takes grouped heads, which it does from torch 2.12."""
    import torch
    from torch.nn.attention import varlen

    if torch.__version__ >= "2.12":
        return

    def varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False):
        if tuple(window_size) != (-1, 0):
            raise NotImplementedError("only causal attention is benchmarked")
        flash = torch.ops.aten._flash_attention_forward
        return flash(
            q,
            k,
            v,
            cu_q,
            cu_k,
            max_q,
            max_k,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scale,
        )[0]

    varlen.varlen_attn = varlen_attn
    os.environ["UNSLOTH_LEAN_VARLEN"] = "0"


def load(name: str, run: dict, fp8: bool) -> tuple:
    if name == "unsloth":
        offer_unsloth_its_fast_attention()
        from unsloth import FastLanguageModel
    import torch

    dtype = torch.bfloat16 if run["training"]["precision"] == "bf16" else torch.float32
    four_bits, lora = run["tuning"]["base_bits"] == 4, {"r": 16, "lora_alpha": 32, "target_modules": TARGETS}
    if name == "unsloth":
        model, tokenizer = FastLanguageModel.from_pretrained(
            run["model"],
            max_seq_length=run["data"]["max_length"],
            dtype=dtype,
            load_in_4bit=four_bits,
            load_in_fp8=fp8,
        )
        checkpointing = run["training"]["gradient_checkpointing"] and "unsloth"
        return FastLanguageModel.get_peft_model(
            model, **lora, use_gradient_checkpointing=checkpointing
        ), tokenizer
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)} if four_bits else {}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(run["model"], dtype=dtype, device_map=device, **options)
    return get_peft_model(model, LoraConfig(**lora, task_type="CAUSAL_LM")), AutoTokenizer.from_pretrained(
        run["model"]
    )


def peer(name: str, folder: Path, option: str, micro_batch: int | None, scratch: Path) -> dict:
    run = tomllib.loads((folder / "run.toml").read_text())
    model, tokenizer = load(name, run, option == "fp8")
    import torch
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    cuda, settings, rows = (
        torch.cuda.is_available(),
        run["training"],
        json.loads((folder / "rows.json").read_text()),
    )
    steps, micro_batch, times = len(rows) // settings["batch_size"], micro_batch or settings["batch_size"], []

    class Clock(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step in (
                steps // 2,
                steps,
            ):  # Elsewhere the peer is free to run ahead of the GPU.
                if cuda:
                    torch.cuda.synchronize()
                times.append(time.monotonic())

    kind = run["objective"]["kind"].upper()
    options = getattr(trl, f"{kind}Config")(
        str(scratch / "out"),
        per_device_train_batch_size=micro_batch,
        num_train_epochs=1,
        gradient_accumulation_steps=settings["batch_size"] // micro_batch,
        max_length=run["data"]["max_length"],
        learning_rate=settings["learning_rate"],
        lr_scheduler_type="constant",
        warmup_steps=0,
        weight_decay=0.0,
        optim="adamw_torch_fused",
        bf16=settings["precision"] == "bf16",
        use_cpu=not cuda,
        use_liger_kernel=option == "liger",
        gradient_checkpointing=settings["gradient_checkpointing"],
        logging_first_step=True,
        logging_steps=10**6,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model,
        args=options,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Clock()],
    )
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
    began = time.monotonic()
    mean_loss = trainer.train().training_loss
    if cuda:
        peak = torch.cuda.max_memory_allocated()
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return figures(began, *times, peak, trained, float(trainer.state.log_history[0]["loss"]), mean_loss)


if __name__ == "__main__":
    (arm, _, micro), work, out = sys.argv[1].partition(":"), Path(sys.argv[2]), Path(sys.argv[3])
    trainer_name, _, option = arm.partition("+")
    if trainer_name == "whetstone":
        result = whetstone(work, option)
    else:
        result = peer(trainer_name, work, option, int(micro) if micro else None, out.parent)
    out.write_text(json.dumps(result))
