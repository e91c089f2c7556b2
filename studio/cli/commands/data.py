"""Check training data: its shape, its problems, and what a model would learn from it.

FILE is one or more files, a folder, hf://datasets/OWNER/NAME/SUBSET:SPLIT, or a run file or run folder, whose data,
model and objective are then checked together.
"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from studio.cli import data_flags, run_file
from studio.cli.plain import print_lines
from studio.data.rows import counted, listed, shown
from studio.errors import StudioError
from studio.events import Monitor
from studio.runs.folder import RunFolder

if TYPE_CHECKING:
    from studio.config import DataConfig, RunConfig
    from studio.results.data import DataReport, Lengths, Rendering

_LISTED_PROBLEMS = 20
_LISTED_LABELS = 8
_BARS = " ▁▂▃▄▅▆▇█"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+")
    data_flags.add_arguments(parser)
    add("--model", metavar="M", help="also count tokens, with this model's tokenizer")
    add("--first", metavar="N", type=int, help="read only the first N rows")
    add("--save", metavar="OUT.jsonl", help="write the usable examples")
    run_file.add_trust_flag(parser)
    one = parser.add_mutually_exclusive_group().add_argument
    one("--show", metavar="LINE", type=int, help="print the example on this line, as the model sees it")
    one("--add-question", metavar=("QUESTION", "ANSWER"), nargs=2, help="add a row to the exam of a run file")
    one("--json", action="store_true", help="print JSON")


def run(args: Namespace, monitor: Monitor) -> None:
    from studio.jobs.inspection import full_report, open_inspection

    if args.first is not None and args.first < 1:
        raise StudioError("--first must be at least 1.")
    config = _config(args, monitor)
    if args.add_question:
        _add_question(config, *args.add_question, monitor=monitor)
        return
    inspection, view = open_inspection(
        config, monitor, args.model, args.first, trusted=args.trust_remote_code
    )
    report = full_report(inspection)
    reading = {name: inspection.dataset.about[name] for name in ("unfold", "where")}
    if args.json:
        print(json.dumps(asdict(report) | reading, indent=2))
    elif args.show is None:
        print_lines(_described(report, reading, inspection.config))
    else:
        row = inspection.row_at(args.show)
        file, line = inspection.dataset.place(row)
        print_lines([f"Line {line} of {file}. {inspection.selection.remark(row)}".strip()])
        if (provenance := inspection.provenance(row)).source_text:
            print_lines([f"\nFrom {provenance.source}", provenance.source_text])
        renderings = view.render(inspection, row) if view else []
        for rendering in renderings:
            print_lines(_rendered(rendering))
        for title, turns in ({} if renderings else inspection.turns(row)).items():
            print_lines([f"\n{title}", *(f"{role}: {text}".removeprefix(": ") for role, text in turns)])
    inspection.dataset.require_examples()
    if not report.trainable:
        raise StudioError(report.findings[0].text)
    if args.save:
        inspection.save(Path(args.save), monitor)
        monitor.log(f"Saved {counted(report.usable, 'example')} in {args.save}.")


def _add_question(config: "DataConfig | RunConfig", question: str, answer: str, *, monitor: Monitor) -> None:
    from studio.config import RunConfig
    from studio.data.exam import add_question

    if not isinstance(config, RunConfig):
        raise StudioError("--add-question needs a run file.", "Give the run.toml that names the exam.")
    print_lines([f"Added to {add_question(config.data, question, answer, monitor)}."])


def _config(args: Namespace, monitor: Monitor) -> "DataConfig | RunConfig":
    from studio.config import DataConfig
    from studio.jobs.corrections import next_run

    changes = data_flags.changes(args)
    if len(args.files) == 1 and args.files[0].lower().endswith(".toml"):
        config = run_file.load(args.files[0], args, monitor, [args.model] if args.model else [])
    elif len(args.files) == 1 and RunFolder(args.files[0]).exists():
        config = next_run(args.files[0]).changed({"trust_remote_code": args.trust_remote_code})
    else:
        return DataConfig.parse({"path": args.files}).changed(changes)
    return config.changed({f"data.{name}": value for name, value in changes.items()})


def _described(report: "DataReport", reading: Mapping[str, Any], config: "DataConfig") -> Iterator[str]:
    from studio.data.flags import as_flags, escaped

    yield f"Shape     {report.shape}"
    if report.mapping:
        yield f"Columns   {', '.join(f'{part} = {escaped(column)}' for part, column in report.mapping.items())}"
    if reading["unfold"]:
        yield f"Unfold    {reading['unfold']}"
    if reading["where"]:
        yield f"Where     {' and '.join(reading['where'])}"
    yield f"Rows      {'' if report.complete else 'the first '}{report.rows:,}, of which {report.usable:,} usable"
    if report.labels:
        yield _labels(report.labels)
    if report.lengths:
        yield from _lengths(report.lengths)
    for finding in report.findings:
        yield f"\n{finding.level.capitalize():10}{finding.text}"
        for remedy in finding.remedies:
            yield f"{'':10}{remedy.label}: {as_flags(remedy.changes, config)}"
    if report.problems:
        yield "\nLeft out"
    named = shown(len(report.problems), _LISTED_PROBLEMS)
    for problem in report.problems[:named]:
        yield f"  {problem.file}, line {problem.line}: {problem.reason}"
    if more := len(report.problems) - named:
        yield f"  and {more:,} more, which --json lists"


def _labels(labels: Mapping[str, int]) -> str:
    counts = (f"{label} {rows:,}" for label, rows in labels.items())
    return f"Labels    {len(labels):,}: {listed(counts, _LISTED_LABELS)}"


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
