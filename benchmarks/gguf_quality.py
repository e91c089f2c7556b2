"""KL divergence from F16, by llama-perplexity, of Whetstone's GGUF files and of llama-quantize's.

    python benchmarks/gguf_quality.py MODEL --fit fit.txt --test held-out.txt --work DIR

Both fitted methods see 8,192 tokens of the --fit text. Needs llama.cpp on PATH. Files and figures are
kept in --work, so that a second call does only what is missing.
"""

import argparse
import os
import re
import resource
import subprocess
from pathlib import Path

from studio import jobs
from studio.config.export import ExportConfig

CONTEXT, FIT_TOKENS = 512, 8192


def llama(tool: str, *arguments: object) -> str:
    done = subprocess.run([f"llama-{tool}", *map(str, arguments)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def ours(args: argparse.Namespace, quant: str, fitted: bool) -> Path:
    mode = "fitted" if fitted else "plain"

    def found(name: str) -> Path | None:
        return next(args.work.glob(f"{mode}-*/*-{name}.gguf"), None)

    if not found(quant):
        quants = [quant] if quant == "F16" else [name for name in args.quants if not found(name)]
        folder, start = args.work / "-".join([mode, *quants]), cpu_seconds()
        settings = {
            "source": args.model,
            "format": "gguf",
            "quants": quants,
            "out": str(folder),
            "check": False,
        }
        jobs.export(ExportConfig.parse(settings | {"data": str(args.fit) if fitted else None}))
        print(f"{folder.name}: {cpu_seconds() - start:.0f} CPU-seconds", flush=True)
    return found(quant)


def theirs(args: argparse.Namespace, quant: str, fitted: bool) -> Path:
    f16, matrix = ours(args, "F16", False), args.work / "imatrix.gguf"
    path = args.work / f"llama-{'imatrix' if fitted else 'plain'}-{quant}.gguf"
    if fitted and not matrix.exists():
        size = ("-c", CONTEXT, "-b", CONTEXT, "--chunks", FIT_TOKENS // CONTEXT)
        llama("imatrix", "-m", f16, "-f", args.fit, "-o", matrix, *size, "--no-ppl", "-t", args.threads)
    if not path.exists():
        llama("quantize", *(["--imatrix", matrix] if fitted else []), f16, path, quant, args.threads)
    return path


def divergence(args: argparse.Namespace, model: Path) -> tuple[float, float]:
    """The mean and its standard error."""
    base = args.work / f"{args.test.stem}-{args.chunks}.logits"
    common = ("-c", CONTEXT, "-b", CONTEXT, "-t", args.threads, "--no-warmup", "--kl-divergence-base", base)
    if not base.exists():
        llama("perplexity", "-m", ours(args, "F16", False), "-f", args.test, "--chunks", args.chunks, *common)
    log = model.with_suffix(f".{base.stem}.log")
    if not log.exists():
        log.write_text(llama("perplexity", "-m", model, "--kl-divergence", *common))
    mean, error = re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", log.read_text())[0]
    return float(mean), float(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("--fit", "--test", "--work"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--quants", nargs="+", default=["Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K"])
    parser.add_argument(
        "--chunks", type=int, default=8, help="of 512 tokens; the second half of each is scored"
    )
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument(
        "--only-fitted", action="store_true", help="skip Whetstone's files that are not fitted"
    )
    args = parser.parse_args()
    methods = {
        "llama-quantize": (theirs, False),
        "Whetstone, not fitted": (ours, False),
        "llama-quantize --imatrix": (theirs, True),
        "Whetstone, fitted": (ours, True),
    }
    if args.only_fitted:
        del methods["Whetstone, not fitted"]
    for quant in args.quants:
        plain = None
        for label, (make, fitted) in methods.items():
            path = make(args, quant, fitted)
            mean, error = divergence(args, path)
            plain = plain or mean
            size = path.stat().st_size / 2**20
            print(
                f"{quant:7}{label:26}{size:7.1f} MB  KL {mean:.5f} ± {error:.5f}  {mean / plain:.3f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
