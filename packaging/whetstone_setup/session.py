"""One visit to set-up: the choices that the terminal and the window both offer, and acting on them."""

import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from whetstone_setup import hardware, libraries
from whetstone_setup.environment import Plan
from whetstone_setup.folder import Folder
from whetstone_setup.process import Report, SetupError
from whetstone_setup.release import Release

KEPT = "Your runs, models and settings are kept."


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
        return cls(release, folder, detected, str(build), menu and (not before or before.menu))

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
        return self.folder.plan(self.release, self.build)

    def install(self, plan: Plan, report: Report, asker: list[str]) -> str:
        """Returns what is left for the user to do, if anything."""
        advice = libraries.provide(asker, report)
        try:
            chosen = plan.build != self.detected.build
            self.folder.install(self.release, plan, report, chosen=chosen, menu=self.menu)
        except SetupError as error:
            raise SetupError(f"{advice}\n\n{error}".strip()) from None
        return advice
