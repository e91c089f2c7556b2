"""What the check of an installation found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Diagnostic:
    """A warning costs a feature; a failure means that training will not work there."""

    name: str
    state: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class Diagnosis:
    checks: tuple[Diagnostic, ...]

    @property
    def passed(self) -> bool:
        return all(check.state != "failed" for check in self.checks)

    def text(self) -> str:
        """The whole report, for a terminal or a bug report."""
        lines = []
        for check in self.checks:
            lines.append(f"{check.state:9}{check.name}: {check.detail}")
            if check.remedy:
                lines.append(f"{'':9}{check.remedy}")
        return "\n".join([*lines, "Whetstone can train here." if self.passed else "A check failed."])
