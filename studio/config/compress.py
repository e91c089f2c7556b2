"""The [quantization] and [pruning] sections of a run file."""

from typing import Literal

from studio.config.base import Section, setting


class QuantizationConfig(Section):
    kind: Literal["none"] = setting("none", "Quantization-aware training", "Train against rounded weights.")


class PruningConfig(Section):
    kind: Literal["none"] = setting("none", "Pruning while training", "Remove weights as training goes.")
