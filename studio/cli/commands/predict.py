"""Answer every row of a file, and save the rows with their answers.

Labels are held to those of training and come with a confidence. JSON is held to its schema. Ctrl-C saves the rows
that are done.
"""

import json
from argparse import ArgumentParser, Namespace

from studio import jobs
from studio.cli import INTERRUPTED
from studio.cli.answers import printable
from studio.cli.data_flags import assignment
from studio.config import PredictConfig
from studio.events import Monitor, Text

_LISTED_LABELS = 20


def add_arguments(parser: ArgumentParser) -> None:
    helps = {name: info.description for name, info in PredictConfig.model_fields.items()}
    add = parser.add_argument
    add("source", metavar="SOURCE", help=helps["source"])
    add("--data", required=True, metavar="FILE", help=helps["data"])
    add("--out", required=True, metavar="OUT", help=helps["out"])
    add("--map", action="append", default=[], metavar="prompt=COL", help=helps["columns"])
    add("--system", metavar="TEXT", help="The system prompt; '' for none. Default: the one of training.")
    add("--no-hold", dest="hold", action="store_false", help="Let it answer outside its labels or schema.")
    add("--max-tokens", metavar="N", help=helps["max_tokens"])
    add("--unfold", metavar="LIST", help=helps["unfold"])
    add("--no-header", dest="header", action="store_false", help="The columns are named 1, 2, 3…")
    add("--encoding", help=helps["encoding"])
    add("--device", help=helps["device"])
    add("--base-bits", type=int, choices=(4, 8, 16), help=helps["base_bits"])
    add("--trust-remote-code", action="store_true", help=helps["trust_remote_code"])
    add("--overwrite", action="store_true", help=helps["overwrite"])
    add("--json", action="store_true", help="Print the summary as JSON.")


def run(args: Namespace, monitor: Monitor) -> int:
    given = {name: value for name, value in vars(args).items() if value is not None}
    given["columns"] = dict(assignment("--map", text) for text in args.map)
    config = PredictConfig.parse({name: given[name] for name in PredictConfig.model_fields if name in given})
    result = jobs.predict(config, monitor)
    monitor.emit(Text(""))  # clears the progress line
    if args.json:
        summary = {name: value for name, value in vars(result).items() if name != "first"}
        print(json.dumps(summary, indent=2, default=str))
    else:
        print(result.summary)
        for label, rows in list(result.labels.items())[:_LISTED_LABELS]:
            print(f"{rows:>9,}  {printable(label)}")
        print(f"Saved {result.path}")
    return INTERRUPTED if result.stopped else 0
