"""How quick the window is. Without a display, run it under `xvfb-run -a`.

    python benchmarks/window.py [start] [delay] [list] [pan] [repeat]

It works in a temporary home. `delay` trains the bundled sample for real; the rest need no download.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtWidgets import QApplication

from studio import paths
from studio.config import RunConfig
from studio.events import Step
from studio.gui import app
from studio.gui.widgets.dialogs import ask
from studio.gui.window import Window
from studio.runs.folder import RunFolder
from studio.runs.metrics import Recorder

SAMPLE = paths.resource("samples", "sft.toml")
FIRST_PAINT = """
import os, sys, time
from studio.cli.main import main
from studio.gui.window import Window
from PySide6.QtCore import QTimer

def painted():
    print(time.time(), time.process_time(), "torch" in sys.modules, flush=True)
    os._exit(0)

Window.paintEvent = lambda *_: QTimer.singleShot(0, painted)
main([])
"""


def wait_until(condition):
    loop, timer = QEventLoop(), QTimer(interval=5)
    timer.timeout.connect(lambda: condition() and loop.quit())
    timer.start()
    loop.exec()
    timer.stop()


class Stopwatch:
    def __init__(self):
        self._began = time.perf_counter(), time.process_time()

    def __str__(self):
        return f"{time.perf_counter() - self._began[0]:.2f} s ({time.process_time() - self._began[1]:.2f} s of CPU)"


class Delays:
    """How late a 10 ms timer is, while a run takes its steps."""

    def __init__(self, window):
        self.late, self._trainer, self._last = [], window.trainer, time.perf_counter()
        self._timer = QTimer(window, interval=10, timerType=Qt.TimerType.PreciseTimer)
        self._timer.timeout.connect(self._tick)
        self._timer.start()

    def _tick(self):
        now = time.perf_counter()
        if self._trainer.task and self._trainer.state == "running":
            self.late.append(max(0, 1000 * (now - self._last) - 10))
        self._last = now

    def __str__(self):
        median, p99, worst = np.percentile(self.late, [50, 99, 100])
        return f"median {median:.1f} ms, 99th percentile {p99:.1f} ms, worst {worst:.0f} ms ({len(self.late):,} ticks)"


def stored_run(path, steps):
    """A folder as training leaves it, with made-up numbers and empty checkpoints."""
    folder, noise = RunFolder(path), np.random.default_rng(0).random(steps)
    folder.create(RunConfig.load(SAMPLE))
    recorder = Recorder(folder.path, 0)
    for n in range(1, steps + 1):
        recorder.record(
            Step(n, n / 1000, 3 * n**-0.2 + noise[n - 1], 2e-4, 1 + noise[-n], 900 * n, n / 3, 2**30)
        )
    for place in (folder.final, *map(folder.checkpoint, (1, 2, 3))):
        place.mkdir(parents=True)
        for number in range(6):
            (place / f"{number}.json").touch()
    folder.update(state="finished", step=steps, total_steps=steps)
    return folder.path


def start(window, home):
    times = []
    for _ in range(5):
        began = time.time()
        painted, cpu, torch = subprocess.check_output([sys.executable, "-c", FIRST_PAINT], text=True).split()
        times.append((float(painted) - began, float(cpu)))
    wall, cpu = map(statistics.median, zip(*times, strict=True))
    print(f"Launch to first paint, median of 5: {wall:.2f} s ({cpu:.2f} s of CPU); torch imported: {torch}")


def delay(window, home):
    delays = Delays(window)
    window.start_demo()
    wait_until(lambda: not window.trainer.task)
    assert not window.trainer.failure, window.trainer.failure
    print(f"Event-loop delay while the sample trains: {delays}")


def listing(window, home):
    for number in range(500):
        stored_run(paths.data_dir() / "runs" / f"run-{number}", 1)
    watch = Stopwatch()
    view = window.go(window.screens.runs)
    wait_until(lambda: len(view.table.rows) >= 500)
    window.repaint()
    print(f"500 runs listed and drawn: {watch}")
    window.go(window.screens.wizard)


def pan(window, home):
    path, page = stored_run(home / "long", 100_000), window.screens.run
    watch = Stopwatch()
    window.open_run(path)
    wait_until(lambda: page.history.step == 100_000)
    print(f"100,000 steps opened: {watch}")
    plot = page.charts.plots["loss"]
    for width in (90_000, 5000):
        frames = []
        for left in np.linspace(0, 100_000 - width, 60):
            began = time.perf_counter(), time.process_time()
            plot.view.setXRange(left, left + width, padding=0)
            plot.canvas.viewport().repaint()
            QApplication.processEvents()
            frames.append((time.perf_counter() - began[0], time.process_time() - began[1]))
        wall, cpu = 1000 * np.median(frames, axis=0)
        print(
            f"Panning with {width:,} steps in view: {wall:.0f} ms a frame ({cpu:.0f} ms of CPU), median of 60"
        )


def repeat(window, home):
    changes = {"model": "new:tiny", "tuning.kind": "full", "training.max_steps": 3, "training.batch_size": 2}
    config = RunConfig.load(SAMPLE).changed(
        changes | {"evaluation.verdict": False, "evaluation.sample_tokens": 2}
    )
    sizes, dialogs = [], 0
    window.warm_up()
    for _ in range(20):
        window.start(config)
        while window.trainer.task:
            QTimer.singleShot(250, lambda: QApplication.activeModalWidget().reject())
            ask(window, "A dialog", "Opened and closed while a run trains.", "Yes")
            dialogs += 1
        assert not window.trainer.failure, window.trainer.failure
        window.go(window.screens.runs)
        wait_until(lambda: not window.worker.pending)
        sizes.append(psutil.Process().memory_info().rss >> 20)
    print(f"Memory in MB after each of 20 runs, with {dialogs} dialogs meanwhile: {sizes}")


def main():
    parts = {"start": start, "delay": delay, "repeat": repeat, "pan": pan, "list": listing}
    with tempfile.TemporaryDirectory() as home:
        os.environ["WHETSTONE_HOME"] = home
        app.prepare_process()
        application = QApplication([])
        window = Window()
        window.resize(1280, 720)
        window.show()
        application.processEvents()
        try:
            for name in sys.argv[1:] or parts:
                parts[name](window, Path(home))
        finally:
            window.worker.shutdown()


if __name__ == "__main__":
    main()
