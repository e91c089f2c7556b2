"""One visit to set-up: the choices that the terminal and the window both offer, and acting on them."""

import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from whetstone_setup import hardware, launchers, libraries
from whetstone_setup.environment import Plan, check
from whetstone_setup.failures import explained
from whetstone_setup.folder import MENU, Folder, make_plan
from whetstone_setup.process import Report, SetupError, log
from whetstone_setup.release import Release

KEPT = "Your runs, models and settings are kept."


@dataclass(frozen=True)
class Outcome:
    folder: Path
    warnings: dict[str, str]  # By what they are about.
    libraries: str  # The command that installs what Qt still lacks.
    on_path: bool

    @property
    def can_open(self) -> bool:
        return not self.libraries and "Window" not in self.warnings

    def describe(self) -> str:
        lines = [f"Whetstone is installed in {self.folder}, and passed a training step."]
        if self.on_path:
            lines.append("The whetstone command works in a new terminal.")
        told_below = "Window" if self.libraries else None
        lines += [f"{name}: {text}" for name, text in self.warnings.items() if name != told_below]
        return "\n".join([*lines, libraries.LACKING] if self.libraries else lines)


@dataclass
class Session:
    release: Release
    folder: Folder
    detected: hardware.Choice
    build: str
    menu: bool

    @classmethod
    def begin(cls, release: Release, folder: Folder, build: str | None, *, menu: bool) -> "Session":
        library, version = platform.libc_ver()
        if library == "glibc" and tuple(map(int, version.split(".")[:2])) < (2, 34):
            raise SetupError(
                f"Qt needs glibc 2.34 (Ubuntu 22.04, Debian 12, RHEL 9), and this system has {version}."
            )
        if release.offline:
            detected = hardware.Choice("cpu", "This offline installer trains on the CPU.")
            if build not in (None, "auto", "cpu"):
                raise SetupError(f"The offline installer has only the CPU build. Use the other for {build}.")
        else:
            detected = hardware.detect()
        before = folder.installed()
        if not build and before and before.chosen and not release.offline:
            build = before.build
        build = detected.build if build in (None, "auto") else build
        # On a Mac, and from the Start menu, format 1 recorded "no menu" without being asked to.
        declined = before and not before.menu and (before.format_version > 1 or sys.platform == "linux")
        return cls(release, folder, detected, str(build), menu and not declined)

    @property
    def builds(self) -> tuple[str, ...]:
        return ("cpu",) if self.release.offline else hardware.BUILDS[sys.platform]

    def move_to(self, typed: str) -> None:
        path = Path(typed.strip()).expanduser()
        if not path.is_absolute():
            raise SetupError("Give the folder's full path.")
        self.folder = Folder(path.resolve())

    def replacing(self) -> str:
        before = self.folder.installed()
        return (
            f"Version {before.version} stays until the new one has passed its check. {KEPT}" if before else ""
        )

    def plan(self) -> Plan:
        return make_plan(self.release, self.build)

    def install(self, plan: Plan, report: Report, asker: list[str]) -> Outcome:
        log.info("Installing in %s. %s", self.folder.path, plan.describe())
        self.folder.require_usable()
        lacking = libraries.provide(asker, report)
        try:
            chosen = plan.build != self.detected.build
            warnings = self.folder.install(self.release, plan, report, chosen=chosen, menu=self.menu)
        except OSError as error:
            raise explained("Set-up could not write its files.", str(error), "Try another folder.") from None
        except SetupError as error:
            if not lacking:
                raise
            raise SetupError(f"{error}\n\nSystem libraries are missing too:\n  {lacking}") from None
        return Outcome(self.folder.path, warnings, lacking, self.menu and MENU not in warnings)

    def check_again(self, outcome: Outcome, report: Report, asker: list[str]) -> Outcome:
        """After the user has seen to what kept the window from opening."""
        lacking = libraries.provide(asker, report)
        if lacking or not (installed := self.folder.installed()):
            return replace(outcome, libraries=lacking)
        warnings = check(self.folder.environment(installed), installed.build, report)
        return replace(outcome, warnings=warnings, libraries="")


def after_failure(folder: Folder) -> str:
    """Where to look, and how to be rid of what is left."""
    lines = [f"The log is {launchers.log_file()}"]
    if folder.is_unfinished():
        lines.append("Run set-up again to go on from here. What it has downloaded is kept.")
        if (uninstaller := launchers.uninstaller(folder.path)).exists():
            lines.append(f"To remove it, run {uninstaller}")
    return "\n".join(lines)
