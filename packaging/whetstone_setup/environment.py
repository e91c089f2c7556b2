"""Resolving, installing and checking one environment."""

import re
import ssl
import sys
import tempfile
import tomllib
import urllib.request
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whetstone_setup import hardware
from whetstone_setup.process import Report, SetupError, format_bytes, run

# The build that the ordinary package index holds for each system.
INDEX_BUILD = {"linux": ["cu130"], "win32": ["cpu"], "darwin": ["apple", "cpu"]}
Wheels = Mapping[str, Mapping[str, Any]]  # Each package's wheel, as a pylock.toml describes it.
NETWORK_REMEDY = "Check the connection and your proxy or package index settings, then try again."


def python_in(environment: Path, *, windowed: bool = False) -> Path:
    if sys.platform == "win32":
        return environment / "Scripts" / ("pythonw.exe" if windowed else "python.exe")
    return environment / "bin" / "python"


def pinned(constraints: Path, name: str) -> str:
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", constraints.read_text(), re.MULTILINE))
    return pins[name]


@dataclass(frozen=True)
class Torch:
    """A way to get torch: a requirement, and the PyTorch index to take it from, if any."""

    requirement: str
    backend: str | None = None
    note: str = ""


def torch_sources(version: str, build: str, system: str = sys.platform) -> list[Torch]:
    """The ways to get a build, in the order to try them. The user's own indexes come first."""
    plain = f"torch==={version}"  # With "==", a local "+cpu" wheel would win over the index's.
    if build in INDEX_BUILD[system]:
        return [Torch(plain)]
    tagged = f"torch=={version}+{build}"
    sources = [Torch(tagged), Torch(tagged, backend=build)]
    if build == "cpu":
        note = "The CPU build of PyTorch is out of reach. The larger standard build also runs on the CPU."
        sources.append(Torch(plain, note=note))
    return sources


@dataclass(frozen=True)
class Plan:
    build: str
    torch: Torch
    sizes: Mapping[str, int]  # Of each package that must be downloaded; 0 if its index does not say.

    def describe(self) -> str:
        if not self.sizes:
            return "Nothing needs to be downloaded."
        total = format_bytes(sum(self.sizes.values()))
        unknown = ", ".join(name for name, size in self.sizes.items() if not size)
        rest = f", plus {unknown}, whose size is not known" if unknown else ""
        return f"{self.torch.note} Up to {total} will be downloaded{rest}.".strip()


def download_sizes(wheels: Wheels, environ: Mapping[str, str]) -> dict[str, int]:
    """The bytes to fetch for each package, leaving out files on this machine."""
    context = ssl.create_default_context()
    # The installer's Python does not know where the system keeps its certificates, and has its own.
    for bundle in (Path(sys.prefix, "ssl", "cacert.pem"), Path(environ.get("SSL_CERT_FILE", ""))):
        if bundle.is_file():
            context.load_verify_locations(bundle)
    proxy = {"https": environ["HTTPS_PROXY"]} if "HTTPS_PROXY" in environ else None
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler(proxy), urllib.request.HTTPSHandler(context=context)
    )

    def size(wheel: Mapping[str, Any]) -> int:
        if "size" in wheel:
            return wheel["size"]
        try:  # Not every index lists sizes.
            request = urllib.request.Request(wheel["url"], method="HEAD", headers={"User-Agent": "whetstone"})
            with opener.open(request, timeout=20) as response:
                return int(response.headers.get("Content-Length", 0))
        except OSError:
            return 0

    remote = {name: wheel for name, wheel in wheels.items() if wheel.get("url", "").startswith("http")}
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(remote, pool.map(size, remote.values()), strict=True))


@dataclass(frozen=True)
class Recipe:
    """What to install, and the uv that does it.

    uv splits some paths at spaces, so it runs in `folder`, which holds constraints.txt, and
    `requirement` and `options` name files relative to that.
    """

    uv: Path
    folder: Path
    requirement: str
    environ: Mapping[str, str]
    options: tuple[str, ...] = ()

    def _command(self, action: str, python: Path, torch: Torch) -> list[str | Path]:
        backend = ["--torch-backend", torch.backend] if torch.backend else []
        common = ["--python", str(python), "-c", "constraints.txt", "--color", "never"]
        return [self.uv, "pip", action, *common, *self.options, *backend]

    def resolve(self, build: str, python: Path) -> tuple[Torch, Wheels]:
        with tempfile.TemporaryDirectory() as scratch:
            wanted, lock = Path(scratch, "wanted.txt"), Path(scratch, "pylock.toml")
            for torch in torch_sources(pinned(self.folder / "constraints.txt", "torch"), build):
                wanted.write_text(f"{self.requirement}\n{torch.requirement}\n", encoding="utf-8")
                command = [*self._command("compile", python, torch), "--quiet", wanted, "-o", lock]
                ok, output = run(command, cwd=self.folder, env=self.environ)
                if ok:
                    packages = tomllib.loads(lock.read_text(encoding="utf-8"))["packages"]
                    return torch, {p["name"]: p["wheels"][-1] for p in packages if p.get("wheels")}
        raise SetupError(f"The packages could not be found. {NETWORK_REMEDY}\n\n{output}")

    def plan(self, build: str, python: Path) -> Plan:
        torch, wheels = self.resolve(build, python)
        return Plan(build, torch, download_sizes(wheels, self.environ))

    def install(self, plan: Plan, environment: Path, report: Report) -> None:
        """What was downloaded stays in uv's cache, so a second attempt goes on where the first stopped."""
        active: list[str] = []
        fetched = 0

        def follow(line: str) -> None:
            nonlocal fetched
            verb, name, *_ = (*line.split(), "", "")
            if verb == "Downloading":
                active.append(name)
            elif verb == "Downloaded" and name in active:
                active.remove(name)
                fetched += plan.sizes.get(name, 0)
                text = f"Downloading {', '.join(active[:3])}" if active else "Unpacking"
                report(text, fetched / max(sum(plan.sizes.values()), 1))

        report("Downloading the packages" if plan.sizes else "Unpacking the packages", None)
        command = self._command("install", python_in(environment), plan.torch)
        command += [*self.requirement.split(), plan.torch.requirement]
        ok, output = run(command, cwd=self.folder, env=self.environ, on_line=follow)
        if not ok:
            full = "No space left" in output or "not enough space" in output
            remedy = "The disk is full: free some space and try again." if full else NETWORK_REMEDY
            raise SetupError(
                f"The packages could not be installed. {remedy}\n\n{output[output.find('error:') :]}"
            )


def check(environment: Path, build: str, report: Report) -> None:
    """Trains a tiny model for a step, on the device that the build is for."""
    report("Checking the installation with a training step", None)
    command: list[str | Path] = [python_in(environment), "-I", "-X", "utf8", "-m", "studio", "doctor"]
    ok, output = run([*command, "--device", hardware.device_of(build)])
    if not ok:
        other = "" if build == "cpu" else " To do without the GPU, choose CPU only (--torch cpu)."
        raise SetupError(f"The new installation failed its check.{other}\n\n{output}")
