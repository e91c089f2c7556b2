"""Frozen settings: the one home of each default, bound and help text."""

from studio.config.chat import ChatConfig, SamplingConfig
from studio.config.compress import MergeConfig, PruneConfig, PruningConfig, QuantizationConfig
from studio.config.data import DataConfig
from studio.config.evaluation import EvaluateConfig, EvaluationConfig
from studio.config.export import ExportConfig
from studio.config.finding import FindConfig
from studio.config.predict import PredictConfig
from studio.config.run import ResumeConfig, RunConfig
from studio.config.serve import ServeConfig
from studio.config.synthesize import SynthesizeConfig
from studio.config.training import ObjectiveConfig, TrainingConfig, TuningConfig

__all__ = [
    "ChatConfig",
    "DataConfig",
    "EvaluateConfig",
    "EvaluationConfig",
    "ExportConfig",
    "FindConfig",
    "MergeConfig",
    "ObjectiveConfig",
    "PredictConfig",
    "PruneConfig",
    "PruningConfig",
    "QuantizationConfig",
    "ResumeConfig",
    "RunConfig",
    "SamplingConfig",
    "ServeConfig",
    "SynthesizeConfig",
    "TrainingConfig",
    "TuningConfig",
]
