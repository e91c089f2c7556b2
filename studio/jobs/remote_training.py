"""Training on another machine: the run's folder goes there, is resumed there, and is mirrored here meanwhile."""

import uuid
from contextlib import suppress
from pathlib import Path

from studio.config import ResumeConfig, RunConfig
from studio.config.base import HERE
from studio.config.run import CHOSEN_FOR_A_DEVICE
from studio.devices import best_device
from studio.errors import Cancelled, Damaged, StudioError
from studio.events import Event, HandedOver, Monitor, RunStarted
from studio.jobs.job import Job
from studio.jobs.remote_following import Follower
from studio.models.lineage import folder_of
from studio.remote import agent, machines, mirror
from studio.remote.connection import Connection, Slot
from studio.remote.inputs import FurtherThere, Inputs
from studio.remote.link import Link, working_on
from studio.remote.machines import Machine
from studio.remote.ssh import Vanished
from studio.results.training import RunResult
from studio.runs import checkpoint
from studio.runs.folder import CONFIG, RunFolder
from studio.runs.known import remember


def with_fixed_model(config: RunConfig) -> RunConfig:
    """A run's name would mean other weights once it has trained on."""
    run = RunFolder.around(config.model)
    is_whole_run = run and Path(config.model) in (run.path, run.path / CONFIG)
    return config.changed({"model": str(folder_of(str(run.path)))}) if run and is_whole_run else config


def machine_for(folder: RunFolder, request: ResumeConfig, monitor: Monitor) -> Machine | None:
    """Where a resumed run goes on. None is this computer."""
    name = request.machine or folder.config().machine
    if name in (None, HERE):
        return None
    if not request.machine and not machines.find(name):
        monitor.warn(f"The run was on {name}, which is not among your machines, so it continues here.")
        return None
    return machines.named(str(name))


def train(folder: RunFolder, machine: Machine, request: ResumeConfig, monitor: Monitor) -> RunResult:
    """Sends the run, which the caller has locked, and follows it to its end."""
    monitor.progress(f"Connecting to {machine.name}")
    try:
        with Connection(machine, monitor) as connection:
            with working_on(machine):
                link = _send(folder, connection, monitor)
            there = request.changed({"run_dir": Slot(connection, link.slot).path, "machine": None})
            return Follower(folder, link, connection, monitor).follow_and_tell(Job("resume", there))
    except FurtherThere as further:
        if further.run.path != folder.path:
            raise
        monitor.log(f"{further.cause} The run goes on from there.")
        link = further.link
    _hand_over(folder, link)
    return _caught_up(folder, link, request, monitor) or train(folder, machine, request, monitor)


def _send(folder: RunFolder, connection: Connection, monitor: Monitor) -> Link:
    _set_damaged_aside(folder, monitor)
    inputs = Inputs(monitor)
    inputs.add_run(folder, _for_devices(folder, connection.machine))
    slot = inputs.slot(connection, folder.path).name
    copies = inputs.send(connection)
    monitor.check()
    link = Link(connection.machine.name, agent.run_job(slot) + uuid.uuid4().hex, slot, dict(copies.copies))
    _hand_over(folder, link)
    return link


def _hand_over(folder: RunFolder, link: Link) -> None:
    mirror.set_machine(folder, link.machine)
    remember(folder.path)
    link.write(folder)  # Before the job starts: one that nothing here knew of would train on unseen.
    folder.update(state="running", error="")


def follow(run_dir: Path, monitor: Monitor) -> RunResult:
    """Catches up with a run that was left on another machine, and follows it to its end. It starts nothing."""
    folder = RunFolder(run_dir)
    with folder.locked():
        link = Link.read(folder)
        if not link:
            raise StudioError(f"The run in {run_dir} is not on another machine.", "Resume it.")
        follower = _rejoined(folder, link, monitor)
        follower.job.keeps_pause = True
        return follower.follow_and_tell()


def rejoin(folder: RunFolder, request: ResumeConfig, monitor: Monitor) -> RunResult | None:
    """For `resume`: follows the job that has the run, if there is one. None means that the run is home and idle.

    A run that is to go on somewhere else is stopped first.
    """
    if request.machine not in (None, HERE):
        machines.named(str(request.machine))  # A slip in its name must not stop the run.
    if not folder.link.exists():
        return None
    with folder.locked():
        link = Link.read(folder)
        if not link:
            return None
        is_moving = request.machine not in (None, link.machine) or not machines.find(link.machine)
        if is_moving:
            _bring_home(folder, link, monitor)
            return None
        return _caught_up(folder, link, request, monitor)


def _caught_up(folder: RunFolder, link: Link, request: ResumeConfig, monitor: Monitor) -> RunResult | None:
    """None if the job had ended unwatched, and the run has more to do."""
    follower = _rejoined(folder, link, monitor)
    try:
        result = follower.follow()
    except StudioError as error:
        if follower.was_training or folder.link.exists():
            follower.tell_if_idle()
            raise
        monitor.warn(error.cause)
        return None
    except Cancelled:
        if follower.was_training or monitor.cancelled:
            raise
        return None
    wants_more = bool(request.epochs or request.max_steps)
    is_over = not wants_more if result.state == "finished" else follower.was_training
    if not (is_over or monitor.cancelled):
        return None
    follower.tell_if_idle()
    return result


def _rejoined(folder: RunFolder, link: Link, monitor: Monitor) -> Follower:
    return Follower(folder, link, Connection(machines.named(link.machine), monitor), monitor)


def _bring_home(folder: RunFolder, link: Link, monitor: Monitor) -> None:
    def listen(event: Event) -> None:
        if not isinstance(event, (HandedOver, RunStarted)):  # The run is yet to begin where it is going.
            monitor.emit(event)
        if monitor.cancelled:
            stopping.detach()

    stopping = Monitor(listen)
    stopping.cancel()
    follower = None
    try:
        follower = _rejoined(folder, link, stopping)
        with suppress(Cancelled):
            follower.follow_and_tell()
    except StudioError as error:
        is_gone = not follower or (isinstance(error, Vanished) and not follower.was_reached)
        if folder.link.exists() and not is_gone:  # Once that is mended, its progress can be had.
            raise
        left = " It has not been stopped there." if folder.link.exists() else ""
        monitor.warn(f"{error.cause} The run goes on from what is here.{left}")
    monitor.check()
    if folder.link.exists():
        mirror.set_machine(folder, None)  # Its page must not say that all has come home from there.
        Link.remove(folder)


def _set_damaged_aside(folder: RunFolder, monitor: Monitor) -> None:
    """Here, since only the newest checkpoint is sent."""
    for path in reversed(folder.checkpoints()):
        try:
            checkpoint.verify(path, to_resume=True)
            return
        except Damaged as error:
            aside = checkpoint.set_aside(path, "damaged")
            monitor.warn(f"{error.cause} The checkpoint is set aside as {aside.name}.")


def _for_devices(folder: RunFolder, machine: Machine) -> RunConfig:
    """A new run needs the devices that it names. One that arrives from a CPU takes a GPU, if there is one."""
    config = folder.config()
    if config.machine != machine.name:
        has_gpu = best_device(list(machine.devices)).kind != "cpu"
        return (
            config.changed(dict.fromkeys(CHOSEN_FOR_A_DEVICE, "auto"))
            if has_gpu and config.device == "cpu"
            else config
        )
    usable = [device.id for device in machine.devices if device.usable]
    is_new = not folder.status().total_steps
    if is_new and not {*config.device.split(",")} <= {"auto", *usable}:
        cause = f"The device {config.device} cannot be used on {machine.name}."
        raise StudioError(cause, f"Choose from: {', '.join(usable)}.", field="device")
    return config
