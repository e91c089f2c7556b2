"""Check training data: its shape, its problems, and what a model would learn from it.

FILE is one or more files, a folder, hf://datasets/OWNER/NAME, or a run file, whose data, model and
objective are then checked together.
"""

import json
import shlex
import sys
import tomllib
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from studio.cli import run_file
from studio.data.rows import counted
from studio.errors import StudioError
from studio.events import Monitor

if TYPE_CHECKING:
    from studio.config import DataConfig, RunConfig
    from studio.results.data import DataReport, Lengths, Rendering

_LISTED_PROBLEMS = 20
_BARS = " ▁▂▃▄▅▆▇█"
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if chr(code) not in "\n\t"}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+")
    add(
        "--map",
        metavar="PART=COL",
        action="append",
        default=[],
        help="the column, or a template such as 'Classify: {text}', for prompt, response, chosen…",
    )
    add(
        "--set", metavar="NAME=VALUE", action="append", default=[], help="a [data] setting, as max_length=512"
    )
    add("--model", metavar="M", help="also count tokens, with this model's tokenizer")
    add("--first", metavar="N", type=int, help="read only the first N rows")
    add("--save", metavar="OUT.jsonl", help="write the usable examples")
    run_file.add_trust_flag(parser)
    shown = parser.add_mutually_exclusive_group().add_argument
    shown("--show", metavar="LINE", type=int, help="print the example on this line, as the model sees it")
    shown("--json", action="store_true", help="print JSON")


def run(args: Namespace, monitor: Monitor) -> None:
    from studio.jobs.inspection import full_report, open_inspection

    if args.first is not None and args.first < 1:
        raise StudioError("--first must be at least 1.")
    config = _config(args, monitor)
    inspection, view = open_inspection(
        config, monitor, args.model, args.first, trusted=args.trust_remote_code
    )
    report = full_report(inspection)
    if args.json:
        print(json.dumps(asdict(report), indent=2))
    elif args.show is None:
        _print(_described(report))
    else:
        row = inspection.row_at(args.show)
        file, line = inspection.dataset.place(row)
        _print([f"Line {line} of {file}. {inspection.selection.remark(row)}".strip()])
        renderings = view.render(inspection, row) if view else []
        for rendering in renderings:
            _print(_rendered(rendering))
        for title, turns in ({} if renderings else inspection.turns(row)).items():
            _print([f"\n{title}", *(f"{role}: {text}".removeprefix(": ") for role, text in turns)])
    inspection.dataset.require_examples()
    if not report.trainable:
        raise StudioError(report.findings[0].text)
    if args.save:
        inspection.save(Path(args.save), monitor)
        monitor.log(f"Saved {counted(report.usable, 'example')} in {args.save}.")


def _assignments(flag: str, given: list[str]) -> Iterator[tuple[str, str]]:
    for text in given:
        name, equals, value = text.partition("=")
        if not equals:
            raise StudioError(f"{flag} {text} has no equals sign.", "Write it as in --map prompt=question.")
        yield name.strip(), value


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def _config(args: Namespace, monitor: Monitor) -> "DataConfig | RunConfig":
    from studio.config import DataConfig

    changes = {name.removeprefix("data."): _value(value) for name, value in _assignments("--set", args.set)}
    if isinstance(changes.get("leave_out"), str):
        changes["leave_out"] = changes["leave_out"].split(",")
    if args.map:
        changes["columns"] = dict(_assignments("--map", args.map))
    if len(args.files) == 1 and args.files[0].lower().endswith(".toml"):
        config = run_file.load(args.files[0], args, monitor, [args.model] if args.model else [])
        return config.changed({f"data.{name}": value for name, value in changes.items()})
    return DataConfig.parse({"path": args.files}).changed(changes)


def _print(lines: Iterator[str] | list[str]) -> None:
    """The data's own text must not reach the terminal as commands, nor fail in a narrow encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.translate(_CONTROLS).encode(encoding, "replace").decode(encoding))


def _described(report: "DataReport") -> Iterator[str]:
    yield f"Shape     {report.shape}"
    if report.mapping:
        yield f"Columns   {', '.join(f'{part} = {column}' for part, column in report.mapping.items())}"
    yield f"Rows      {'' if report.complete else 'the first '}{report.rows:,}, of which {report.usable:,} usable"
    if report.lengths:
        yield from _lengths(report.lengths)
    for finding in report.findings:
        yield f"\n{finding.level.capitalize():10}{finding.text}"
        for remedy in finding.remedies:
            flags = " ".join(f"--set {shlex.quote(one)}" for one in _written(remedy.changes))
            yield f"{'':10}{remedy.label}: {flags}"
    if report.problems:
        yield "\nLeft out"
    for problem in report.problems[:_LISTED_PROBLEMS]:
        yield f"  {problem.file}, line {problem.line}: {problem.reason}"
    if (more := len(report.problems) - _LISTED_PROBLEMS) > 0:
        yield f"  and {more:,} more, which --json lists"


def _written(changes: Mapping[str, Any]) -> Iterator[str]:
    for name, value in changes.items():
        if isinstance(value, dict):
            yield from (f"{name}.{key}={one}" for key, one in value.items())
        else:
            yield f"{name}={','.join(value) or '[]' if isinstance(value, list) else value}"


def _lengths(lengths: "Lengths") -> Iterator[str]:
    yield f"Tokens    {lengths.total:,} in all; median {lengths.median:,}, longest {lengths.longest:,}"
    bars = "".join(_BARS[-(-8 * count // max(lengths.counts))] for count in lengths.counts)
    yield f"{'':10}0 {bars} {lengths.edges[-1]:,}"
    yield f"Limit     {lengths.limit:,}; suggested {lengths.suggested_limit:,}"


def _rendered(rendering: "Rendering") -> Iterator[str]:
    title = f"{rendering.title}: " if rendering.title else ""
    yield f"\n{title}{rendering.tokens:,} tokens, of which the {rendering.trained:,} in ⟦ ⟧ are trained"
    kept = "".join(f"⟦{p.text}⟧" if p.trained else p.text for p in rendering.pieces if not p.cut)
    yield kept.replace("⟧⟦", "")
    if cut := "".join(piece.text for piece in rendering.pieces if piece.cut):
        yield f"----- cut off here -----\n{cut}"
    if rendering.hidden:
        yield f"… and {rendering.hidden:,} more tokens"
