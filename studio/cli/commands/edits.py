"""List the edits of a run's data, make one, or revert some.

RUN is a run file, whose edits are changed in place, or a run folder, whose new edits are for its next run. The data
itself is never changed.
"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from studio import paths
from studio.cli import data_flags
from studio.cli.data_flags import assignment
from studio.cli.plain import print_lines
from studio.config import DataConfig
from studio.config.run import EDITS_SUFFIX
from studio.data.rows import counted, quoted, shown
from studio.errors import StudioError
from studio.events import Monitor
from studio.runs.folder import RunFolder

if TYPE_CHECKING:
    from studio.data.edits import Edit, Edits
    from studio.data.inspection import Inspection
    from studio.jobs.drafts import Draft

_LINE_CHARS = 200
_LISTED_UNDONE = 10
_ROW = "rows, by line, FILE:LINE, or the key that `eval --out` gives"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run_file", metavar="RUN")
    add("--row", metavar="ROW", nargs="+", action="extend", default=[], help=_ROW)
    one = parser.add_mutually_exclusive_group().add_argument
    one("--answer", metavar="TEXT", help="give those rows this answer")
    one(
        "--cell",
        metavar="COL=VALUE",
        action="append",
        default=[],
        help="set a cell of those rows, or of a new one",
    )
    one("--leave-out", action="store_true", help="leave those rows out")
    one("--restore", action="store_true", help="take them back in, also in spite of a `where` condition")
    one("--revert", metavar="N", nargs="+", help="take out the edits with these numbers, or 'all'")
    one("--json", action="store_true", help="list the edits as JSON, with all of the text")
    add(
        "--add",
        action="store_true",
        help="add to the run's data: a new row of --cell, or those rows of --data",
    )
    add("--data", metavar="FILE", help="work on the rows of this tested file")
    data_flags.add_arguments(parser)
    add("--save", metavar="NEXT.toml", help="write a run folder's next run, with the edits, as a run file")


def run(args: Namespace, monitor: Monitor) -> None:
    from studio.jobs import corrections, drafts, editing
    from studio.jobs.inspection import inspect

    _check(args)
    if args.data:
        data = DataConfig.parse({"path": str(paths.expand(args.data).absolute())})
        draft = editing.of_tested(data.changed(data_flags.changes(args)), args.run_file, monitor)
    else:
        draft = editing.of_run(args.run_file, monitor)
    if args.row or args.add or args.revert:
        _edit(args, draft, monitor)
    elif not args.save:
        latest = draft.data if isinstance(draft, drafts.RunFileDraft) else drafts.corrected(draft.data)
        _list(inspect(latest, monitor, None, None, None), args.json)
    if args.save and (folder := RunFolder.around(args.run_file)):
        corrections.next_run(folder.path).save(paths.expand(args.save))
        print(f"Saved {args.save}, for `whetstone train`.")


def _check(args: Namespace) -> None:
    changes_rows = args.answer is not None or args.cell or args.leave_out or args.restore
    is_new = args.add and args.cell and not args.row and not args.data
    is_copied = args.add and args.data and args.row and not args.leave_out
    if args.reading and not args.data:
        raise StudioError(
            f"{args.reading[0][0]} needs --data.", "A run's data is read with its own settings."
        )
    if args.add and not (is_new or is_copied):
        remedy = "Give a new row with --cell COL=VALUE, or another file's with --data FILE --row ROW."
        raise StudioError("--add has nothing to add.", remedy)
    if changes_rows and not args.row and not is_new:
        raise StudioError("No row is named.", "Give it with --row, or add a new one with --add --cell.")
    if args.row and (args.revert or args.json or not (changes_rows or is_copied)):
        raise StudioError("--row needs a change to make.", "Give --answer, --cell, --leave-out or --restore.")
    if args.save and (args.json or not RunFolder.around(args.run_file)):
        raise StudioError("--save is for a run folder, without --json.", "A run file is changed in place.")
    if args.save and paths.expand(args.save).exists():
        raise StudioError(f"{args.save} is already there.", "Choose another name.")
    if args.save and (copy := paths.expand(args.save).with_suffix(EDITS_SUFFIX)).exists():
        raise StudioError(f"{copy} is already there.", "Choose another name.")


def _edit(args: Namespace, draft: "Draft", monitor: Monitor) -> None:
    """Nothing is saved unless all of it can be done."""
    from studio.data.edits import reverted
    from studio.jobs import editing

    rows = editing.find_rows(draft, args.row)
    cells = dict(assignment("--cell", text) for text in args.cell)
    drafts = [(draft, draft.edits)]
    if args.revert:
        edits = list(draft.edits.values())
        draft.edits = reverted(draft.edits, [edits[n - 1] for n in _numbers(args.revert, len(edits))])
    elif args.answer is not None:
        editing.answer(draft, rows, args.answer, monitor)
    elif args.leave_out:
        editing.leave_out(draft, rows)
    elif args.restore:
        editing.restore(draft, rows)
    elif cells and rows:
        editing.change(draft, rows, cells)
    elif cells:
        editing.add_new(draft, cells)
    if args.data and rows:
        own = editing.of_run(args.run_file, monitor)
        drafts.append((own, own.edits))
        editing.add_from(own, draft, rows, only_again=not args.add)
    changed = [(one, before) for one, before in drafts if one.edits != before]
    for one, before in reversed(changed):  # A run file may refuse.
        file = one.save()
        kept = f", in {file}" if file.exists() else ""
        print_lines(_changes(one, before))
        print_lines([f"{Path(one.data.paths[0]).name} now has {counted(len(one.edits), 'edit')}{kept}."])
    if not changed:
        print("Nothing has changed.")


def _changes(draft: "Draft", before: "Edits") -> Iterator[str]:
    """The rows whose edits are not as they were, in the form of the list."""
    dataset = draft.edited()
    rows = {edit.target: row for row, edit in dataset.applied.items()}
    for number, edit in enumerate(draft.edits.values(), 1):
        if edit != before.get(edit.target):
            row = rows.get(edit.target)
            yield from _described(number, "Not applied" if row is None else dataset.title(row), edit)
    undone = [edit for target, edit in before.items() if target not in draft.edits]
    named = shown(len(undone), _LISTED_UNDONE)
    for edit in undone[:named]:
        yield " ".join(
            f"Undone, no longer {edit.state}  {edit.was or ' | '.join(edit.typed())}".splitlines()
        )[:_LINE_CHARS]
    if undone[named:]:
        yield f"and {len(undone) - named:,} more"


def _described(number: int, place: str, edit: "Edit") -> list[str]:
    lines = [f"{number:<5}{place}, {edit.state}  {edit.was}".rstrip()]
    lines += [f"{'':7}{cell[:_LINE_CHARS]}" for cell in edit.typed()]
    return [" ".join(line.splitlines()) for line in lines]


def _numbers(typed: list[str], count: int) -> set[int]:
    numbers = {str(number): number for number in range(1, count + 1)}
    if typed == ["all"]:
        return set(numbers.values())
    if unknown := [one for one in typed if one not in numbers]:
        remedy = f"Give numbers from 1 to {count}, or all." if count else "The data has no edits."
        raise StudioError(f"There is no edit {quoted(unknown[0])}.", remedy)
    return {numbers[one] for one in typed}


def _records(inspection: "Inspection") -> list[dict[str, object]]:
    records = []
    for number, (edit, row) in enumerate(inspection.edits(), 1):
        dataset = inspection.dataset
        file, line = (None, None) if row is None or dataset.is_added(row) else dataset.place(row)
        place = {"applied": row is not None, "file": file, "line": line}
        records.append({"number": number, "state": edit.state, **place, **asdict(edit)})
    return records


def _list(inspection: "Inspection", as_json: bool) -> None:
    if as_json:
        print(json.dumps(_records(inspection), indent=2))
        return
    if not inspection.edits():
        print("The data has no edits.")
    for number, (edit, row) in enumerate(inspection.edits(), 1):
        print_lines(_described(number, inspection.place_of_edit(row), edit))
