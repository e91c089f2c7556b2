"""Follows a run on another machine until it is home: its events come up, and its folder is mirrored."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from studio.errors import Cancelled, StudioError, explain
from studio.events import CheckpointSaved, Event, HandedOver, Monitor, Progress, RunStarted, Step
from studio.jobs import queue
from studio.jobs.job import Job
from studio.jobs.remote_job import RemoteJob
from studio.remote import contents, mirror
from studio.remote.connection import Connection, NotSetUp, Slot
from studio.remote.link import Link
from studio.remote.places import Places
from studio.remote.ssh import Unavailable, Unreachable, Vanished
from studio.results.training import RunResult
from studio.runs import checkpoint
from studio.runs.folder import RunFolder

MIRROR_SECONDS = 30  # between checkpoints, for the history and the status


class Follower:
    def __init__(self, folder: RunFolder, link: Link, connection: Connection, monitor: Monitor) -> None:
        self.was_reached = False
        self.was_training = False  # whether the job was still at work when it was reached
        self._folder = folder
        self._link = link
        self._connection = connection
        self._monitor = monitor
        self._slot = Slot(connection, link.slot)
        self.job = RemoteJob(connection, link.job, monitor, self._relay, link.slot)
        # The journal is read from its start. Whoever listens has the mirror's history already.
        history = folder.history() if link.is_mirrored else []
        self._told = Counter(map(repr, history))
        self._told_step = max((event.step for event in history if isinstance(event, Step)), default=0)
        self._has_begun = False
        self._is_home = False
        self._has_warned = False
        self._mirror_at = 0.0

    def follow(self, job: Job | None = None) -> RunResult:
        """`job` is started first, on a connection that is open."""
        connection = self._connection
        connection.check = self._check
        self._monitor.emit(HandedOver(self._folder.path, self._link.machine))
        try:
            if job:
                self._start(job)
            else:
                self._monitor.emit(Progress(f"Connecting to {self._link.machine}"))
                connection.open()
            self.was_reached = True
            connection.persist(self._until_home)
        except mirror.Gone:
            with suppress(StudioError):
                self.job.forget()  # It may still be training.
            raise self._lost() from None
        except NotSetUp:
            raise self._unmounted() if connection.machine.may_be_unmounted else self._lost() from None
        except StudioError as error:
            raise self._left(error) if self._folder.link.exists() else error from None
        finally:
            connection.close()
        return self._ended()

    def follow_and_tell(self, job: Job | None = None) -> RunResult:
        try:
            return self.follow(job)
        finally:
            self.tell_if_idle()

    def tell_if_idle(self) -> None:
        """Also after a failure, which is when a rented machine is most easily forgotten."""
        with suppress(StudioError):  # A damaged queue is no fault of this run.
            if self._is_home and not queue.needs(self._connection.machine):
                self._monitor.log(f"Everything is safely here, so {self._link.machine} can be switched off.")

    def _start(self, job: Job) -> None:
        try:
            self._connection.persist(lambda: self.job.start(job))
        except Unavailable:  # It may have started.
            raise
        except StudioError:
            Link.remove(self._folder)
            raise

    def _check(self) -> None:
        """Stop must not end the wait, as the last checkpoint is still to come."""
        if self._monitor.detached:
            raise Cancelled(
                f"The run keeps training on {self._link.machine}. `whetstone resume` catches up with it."
            )

    def _until_home(self) -> None:
        self.job.poll()
        while not self.job.has_ended:
            self.was_training |= self.job.is_running
            if self._has_begun and time.monotonic() >= self._mirror_at:
                self._mirror_if_possible()
            self.job.wait()
            self.job.poll()
        if self.job.is_gone:
            raise mirror.Gone
        if self._has_begun or self.job.has_result or self.job.step > contents.newest_step(self._folder):
            self._mirror()
            self._is_home = True
        Link.remove(self._folder)
        with suppress(StudioError):  # It is a few lines of text.
            self.job.forget()

    def _mirror_if_possible(self) -> None:
        """A full disk here must not keep the user from watching the run, or from stopping it."""
        try:
            self._mirror()
            self._has_warned = False
        except Unreachable:
            raise
        except (StudioError, OSError) as error:
            if not self._has_warned:
                self._monitor.warn(
                    f"The run goes on, but is not being copied here. {explain(error) or error}"
                )
            self._has_warned = True

    def _mirror(self) -> None:
        def meanwhile(done: int, total: int) -> None:
            self.job.poll()
            if self.job.has_ended:
                self._monitor.emit(
                    Progress(f"Copying the run from {self._link.machine}", done, total, "bytes")
                )

        self._mirror_at = time.monotonic() + MIRROR_SECONDS
        if not self._link.is_mirrored:
            aside = self._folder.drop_result()
            if aside:
                self._monitor.log(f"The result is written afresh. The one that was there is kept as {aside}.")
        try:
            arrived = mirror.pull(self._folder, self._slot, Places(self._link.copies), meanwhile)
        except Unreachable:
            self._mirror_at = 0.0
            raise
        if not self._link.is_mirrored:
            self._link = replace(self._link, is_mirrored=True)
            self._link.write(self._folder)
        for path in arrived:
            self._monitor.emit(CheckpointSaved(checkpoint.checkpoint_step(path), path))

    def _relay(self, event: Event) -> None:
        match event:
            case CheckpointSaved():  # It is told once it is here.
                self._mirror_at = 0.0
            case RunStarted():
                self._has_begun = True
                step = max(event.step, self._told_step)
                self._folder.report(total_steps=event.total_steps)
                self._monitor.emit(RunStarted(self._folder.path, step, event.total_steps))
            case HandedOver():
                pass
            case _ if self._told[repr(event)]:
                self._told[repr(event)] -= 1
            case _:
                self._monitor.emit(event)

    def _ended(self) -> RunResult:
        folder = self._folder
        try:
            values = self.job.result() | {"run_dir": folder.path}
        except (StudioError, Cancelled) as error:
            if folder.has_finished() and folder.final.exists():
                folder.update(state="finished")
            elif isinstance(error, Cancelled):
                folder.update(state="stopped")
            else:
                folder.update(state="failed", error=str(error))
            raise
        result = self._connection.checked(values, RunResult)
        folder.update(state=result.state)
        return result

    def _left(self, error: StudioError) -> StudioError:
        """The run is still there, for all that is known."""
        ways = "Try again, or resume it here."
        if not isinstance(error, Vanished):
            ways = "Then try again. If the machine is gone for good, forget it, and resume the run here."
        kind = type(error) if isinstance(error, Unavailable) else StudioError
        return kind(
            error.cause, f"The run may still be training there. {error.remedy} {ways}", field="machine"
        )

    def _unmounted(self) -> StudioError:
        """The link stays, since newer checkpoints may come back with the volume."""
        machine = self._connection.machine
        return Vanished(
            f"{machine.name} has no Whetstone in {machine.folder}.",
            "If that is on a volume, mount it and try again. If it is gone for good, resume the run here: "
            f"it goes on from {self._newest_here()}.",
            field="machine",
        )

    def _newest_here(self) -> str:
        step = contents.newest_step(self._folder)
        return f"the checkpoint of step {step:,}" if step else "its start"

    def _lost(self) -> StudioError:
        folder = self._folder
        error = StudioError(
            f"The run's folder on {self._link.machine} is gone.",
            f"Resume the run, here or on another machine: it goes on from {self._newest_here()}.",
        )
        mirror.set_machine(folder, None)
        Link.remove(folder)
        folder.update(state="finished" if folder.has_finished() else "failed", error=str(error))
        return error
