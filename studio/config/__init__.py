"""Frozen settings: the one home of each default, bound and help text."""

from studio.config.compress import MergeConfig, PruneConfig, PruningConfig, QuantizationConfig
from studio.config.data import DataConfig
from studio.config.evaluation import EvaluationConfig
from studio.config.run import RunConfig
from studio.config.training import ObjectiveConfig, TrainingConfig, TuningConfig

__all__ = [
    "DataConfig",
    "EvaluationConfig",
    "MergeConfig",
    "ObjectiveConfig",
    "PruneConfig",
    "PruningConfig",
    "QuantizationConfig",
    "RunConfig",
    "TrainingConfig",
    "TuningConfig",
]
