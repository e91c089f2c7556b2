"""The [objective], [tuning] and [training] sections of a run file."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from studio.config.base import Section, setting

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1)]
Bits = Literal[16, 8, 4]
_ADAPTERS = ("lora", "dora")
MOST_REPLAYED = 64  # answers in a step: one for each bundled prompt
REPLAY_TOKENS = 48  # the most in one of the answers that are replayed


class ObjectiveConfig(Section):
    kind: Literal["sft", "dpo", "orpo", "distill"] = setting(
        "sft",
        "Objective",
        "SFT imitates examples, DPO and ORPO learn from pairs, distill imitates a teacher.",
        binds=True,
    )
    beta: float = setting(
        0.1,
        "Beta",
        "Higher keeps the model closer to where it started.",
        only=("dpo",),
        gt=0,
        le=10,
        binds=True,
    )
    label_smoothing: float = setting(
        0.0,
        "Label smoothing",
        "The share of pairs that you expect to be the wrong way round.",
        only=("dpo",),
        advanced=True,
        ge=0,
        lt=0.5,
        binds=True,
    )
    weight: float = setting(
        0.1,
        "Preference weight",
        "How hard to push away from rejected answers.",
        only=("orpo",),
        ge=0,
        le=100,
        binds=True,
    )
    teacher: str | None = setting(
        None,
        "Teacher",
        "The model to imitate. It must have the student's tokens.",
        only=("distill",),
        path="source",
    )
    teacher_bits: Bits = setting(
        16,
        "Teacher bits",
        "8 or 4 bits make the teacher take less memory.",
        only=("distill",),
        advanced=True,
        binds=True,
    )
    temperature: float = setting(
        4.0,
        "Temperature",
        "Higher passes on more about the teacher's unlikely tokens, which can drown out the likely ones.",
        only=("distill",),
        gt=0,
        le=100,
        binds=True,
        auto=True,
    )
    alpha: float = setting(
        0.7,
        "Teacher's share",
        "How much of the loss comes from the teacher rather than the data.",
        only=("distill",),
        ge=0,
        le=1,
        binds=True,
    )

    @property
    def uses_pairs(self) -> bool:
        return self.kind in ("dpo", "orpo")

    @model_validator(mode="after")
    def _needs_teacher(self) -> Self:
        if self.kind == "distill" and not self.teacher:
            raise ValueError("Distillation needs a teacher. Set objective.teacher to a model.")
        return self


class TuningConfig(Section):
    kind: Literal["lora", "dora", "full"] = setting(
        "lora",
        "Tuning",
        "LoRA and DoRA train a small adapter; full trains every weight and needs far more memory.",
        binds=True,
    )
    rank: int = setting(
        16, "Rank", "The adapter's size: higher can learn more.", only=_ADAPTERS, ge=1, le=1024, binds=True
    )
    alpha: float = setting(
        32,
        "Alpha",
        "The adapter's strength; twice the rank is usual.",
        only=_ADAPTERS,
        gt=0,
        le=4096,
        binds=True,
    )
    dropout: float = setting(
        0.0,
        "Dropout",
        "Noise on the adapter's input, against overfitting.",
        only=_ADAPTERS,
        advanced=True,
        ge=0,
        lt=1,
        binds=True,
    )
    targets: Literal["all-linear"] | Annotated[list[str], Field(min_length=1)] = setting(
        "all-linear",
        "Target layers",
        "all-linear, or the names of the layers to adapt.",
        only=_ADAPTERS,
        advanced=True,
        binds=True,
    )
    base_bits: Bits = setting(
        16,
        "Base model bits",
        "8 or 4 bits (QLoRA) fit a larger model in the same memory.",
        only=_ADAPTERS,
        binds=True,
    )

    @field_validator("targets", mode="before")
    @classmethod
    def _names_in_one_string(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) and value != "all-linear" else value

    @model_validator(mode="after")
    def _full_needs_floats(self) -> Self:
        if self.kind == "full" and self.base_bits != 16:
            raise ValueError(
                "4- and 8-bit weights cannot be trained. Set base_bits to 16, or use lora or dora."
            )
        return self


class TrainingConfig(Section):
    epochs: float = setting(
        3, "Epochs", "How many times to go through the data. Auto suits the task.", gt=0, le=10_000, auto=True
    )
    max_steps: Count | None = setting(
        None, "Steps", "Train for exactly this many steps, instead of by epochs.", advanced=True
    )
    batch_size: int = setting(
        16,
        "Batch size",
        "Examples in one optimizer step. Auto suits their number.",
        ge=1,
        le=65_536,
        binds=True,
        auto=True,
    )
    learning_rate: Auto | Annotated[float, Field(ge=0, le=1)] = setting(
        "auto",
        "Learning rate",
        "How far each step moves. Auto suits the task, the model and the method.",
        binds=True,
    )
    replay: int = setting(
        0,
        "Replay",
        "Each step also trains on so many of the starting model's own answers to general prompts, "
        "so that it forgets less. 0 is off.",
        advanced=True,
        ge=0,
        le=MOST_REPLAYED,
        binds=True,
    )
    micro_batch_tokens: Auto | Count = setting(
        "auto",
        "Micro-batch tokens",
        "A step is split into micro-batches of this size. It changes memory, not the result.",
        advanced=True,
    )
    schedule: Literal["cosine", "constant", "linear", "cosine_restarts"] = setting(
        "cosine", "Schedule", "How the learning rate falls after the warm-up.", advanced=True, binds=True
    )
    cycles: int = setting(
        3, "Cycles", "How many cosines cosine_restarts runs.", advanced=True, ge=1, le=1000, binds=True
    )
    warmup: float = setting(
        0.05,
        "Warm-up",
        "Below 1, a share of the steps; otherwise a number of steps.",
        advanced=True,
        ge=0,
        binds=True,
    )
    optimizer: Literal["adamw", "adamw_8bit"] = setting(
        "adamw",
        "Optimizer",
        "In 8 bits, AdamW's state takes a quarter of the memory, and rounds a little. That matters in full tuning.",
        advanced=True,
        binds=True,
    )
    weight_decay: float = setting(
        0.01,
        "Weight decay",
        "Pulls the trained matrices towards zero.",
        advanced=True,
        ge=0,
        le=1,
        binds=True,
    )
    max_grad_norm: float = setting(
        1.0,
        "Gradient clipping",
        "Longer gradients are scaled down to this; 0 turns it off.",
        advanced=True,
        ge=0,
        binds=True,
    )
    router_balance: Auto | Annotated[float, Field(ge=0, le=10)] = setting(
        "auto",
        "Router balance",
        "When the routers of a mixture of experts are trained, the weight of the loss that keeps all its "
        "experts in use. Auto is the model's own.",
        advanced=True,
        binds=True,
    )
    seed: int = setting(
        42, "Seed", "The same seed gives the same run.", advanced=True, ge=0, lt=2**31, binds=True
    )
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = setting(
        "auto",
        "Precision",
        "Auto picks the fastest that the device does well. fp8 rounds the frozen layers' products, which speeds "
        "up large models on an RTX 40, an H100 or later.",
        advanced=True,
    )
    gradient_checkpointing: Auto | bool = setting(
        "auto",
        "Gradient checkpointing",
        "Recomputes instead of storing: slower, with much less memory.",
        advanced=True,
    )
    offload_activations: Auto | bool = setting(
        "auto",
        "Activations in RAM",
        "Moves what gradient checkpointing stores from the GPU to RAM. The result is the same. Of no use on a CPU or a Mac.",
        advanced=True,
    )
    streamed_blocks: Auto | Annotated[int, Field(ge=0)] = setting(
        "auto",
        "Blocks in RAM",
        "How many frozen blocks stream from RAM to the GPU. The result is the same. Of no use on a CPU or a Mac.",
        advanced=True,
    )
    fused: bool = setting(
        True, "Fused layers", "Use the faster fused layers where the model allows.", advanced=True
    )
    sharding: Auto | bool = setting(
        "auto",
        "Shard the model",
        "With several GPUs, split the model among them instead of copying it.",
        advanced=True,
    )
    eval_every: Auto | Count = setting(
        "auto", "Validate every", "Steps between validations. Auto does up to ten in a run.", advanced=True
    )
    keep_best: Auto | bool = setting(
        "auto",
        "Keep the best",
        "End with the checkpoint that validates best, rather than the last. Auto does unless you set the length.",
        advanced=True,
    )
    early_stopping: int = setting(
        0,
        "Early stopping",
        "Stop after this many validations without a new best, and keep the best; 0 is off.",
        advanced=True,
        ge=0,
        le=1000,
    )
    checkpoint_every: Auto | Count = setting(
        "auto", "Checkpoint every", "Steps between checkpoints. Auto saves every five minutes.", advanced=True
    )
    keep_checkpoints: int = setting(
        3, "Checkpoints to keep", "The newest ones; the best is kept too.", advanced=True, ge=1, le=10_000
    )
    tensorboard: bool = setting(
        False, "TensorBoard log", "Also write the metrics for TensorBoard.", advanced=True
    )

    @property
    def ends_with_best(self) -> bool:
        return self.keep_best is True or self.early_stopping > 0

    def steps_for(self, examples: int) -> int:
        """An epoch ends with a short batch when the examples don't divide evenly."""
        return self.max_steps or max(
            1, math.ceil(round(self.epochs * math.ceil(examples / self.batch_size), 9))
        )

    @model_validator(mode="after")
    def _memory_settings_agree(self) -> Self:
        if self.offload_activations is True and self.gradient_checkpointing is False:
            raise ValueError(
                "Only checkpointed activations can move to RAM. "
                "Set gradient_checkpointing to auto, or offload_activations to false."
            )
        if self.optimizer == "adamw_8bit" and self.sharding is True:
            raise ValueError(
                "The 8-bit optimizer cannot be sharded. Set sharding to auto, or optimizer to adamw."
            )
        return self

    @field_validator("warmup")
    @classmethod
    def _share_or_steps(cls, value: float) -> float:
        if value >= 1 and value != int(value):
            raise ValueError("Give a share below 1, or a whole number of steps.")
        return value
