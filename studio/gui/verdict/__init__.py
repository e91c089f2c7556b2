"""The tabs of a run that show whether it got better: its samples and its verdict."""

from studio.gui.verdict.samples import SamplesView
from studio.gui.verdict.view import VerdictView

__all__ = ["SamplesView", "VerdictView"]
