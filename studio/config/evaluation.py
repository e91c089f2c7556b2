"""The [evaluation] section of a run file."""

from studio.config.base import Section, setting


class EvaluationConfig(Section):
    verdict: bool = setting(True, "Verdict", "Compare the tuned model with its base when the run ends.")
