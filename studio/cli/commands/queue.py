"""Show the queue, add runs and sweeps to it, or work through it."""

from argparse import ArgumentParser, Namespace

from studio import jobs
from studio.cli import BAD_INPUT, INTERRUPTED, run_file
from studio.errors import StudioError
from studio.events import Event, Monitor

_SOURCES = ("model", "objective.teacher", "tokenizer")


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    add = actions.add_parser("add", help="queue a run file")
    run_file.add_arguments(add)
    add.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="SETTING=A,B",
        help="one run for each value, as in tuning.rank=8,16; repeat it for every combination",
    )
    actions.add_parser("start", help="train the waiting runs, one after another")
    actions.add_parser("remove", help="take runs off the queue").add_argument("ids", nargs="+", metavar="ID")
    actions.add_parser("first", help="move a run to the front").add_argument("ids", nargs=1, metavar="ID")


def run(args: Namespace, monitor: Monitor) -> int:
    from studio.jobs import queue

    known = [item.id for item in queue.items()]
    if unknown := [name for name in getattr(args, "ids", []) if name not in known]:
        raise StudioError(f"The queue has no item {unknown[0]}.", "`whetstone queue` lists them.")
    failures = 0
    match args.action:
        case "add":
            given = (text.partition("=") for text in args.sweep)
            sweep = {key.strip(): queue.split(text) for key, _, text in given}
            models = [str(name) for key in _SOURCES for name in sweep.get(key, ())]
            queue.add(run_file.load(args.run_file, args, monitor, models), sweep)
        case "remove":
            queue.remove(*args.ids)
        case "first":
            queue.move(args.ids[0], -len(known))
        case "start":
            failures = _work(monitor)
    standings = queue.standings()
    for standing in standings:
        loss = "" if standing.eval_loss is None else f"  validation loss {standing.eval_loss:.4f}"
        rank = f" (rank {standing.rank})" if standing.rank else ""
        score = f"  {standing.score}" if standing.score else ""
        run = f"{standing.item.id}  {standing.state:12}{standing.item.name}"
        print(f"{run}{score}{loss}{rank}  {standing.error}".rstrip())
    for caveat in queue.caveats(standings):
        print(caveat)
    if not standings:
        print("The queue is empty.")
    if monitor.cancelled:
        return INTERRUPTED
    return BAD_INPUT if failures else 0


def _work(monitor: Monitor) -> int:
    """Goes on past a run that fails, and counts those that do. A machine that is out of reach ends the work."""
    from studio.jobs import queue
    from studio.remote.ssh import Unavailable

    failures = 0
    taken: list[queue.QueuedRun] = []

    def watch(event: Event) -> None:
        if isinstance(event, queue.Taken):
            taken.append(event.item)
            monitor.log(f"Next in the queue: {event.item.name}")
        monitor.emit(event)

    while not monitor.cancelled:
        taken.clear()
        try:
            if queue.run_next(jobs.train, monitor.relay(watch)) is None:
                break
        except StudioError as error:
            if not taken or isinstance(error, Unavailable):
                raise
            failures += 1
            monitor.warn(str(error))
    return failures
