"""The set-up window. It is Tk, since Qt is among the things that it has yet to download."""

import functools
import queue
import sys
import threading
import time
import tkinter as tk
from collections.abc import Callable
from pathlib import Path
from tkinter import filedialog, font, messagebox, ttk
from typing import Any

from whetstone_setup import hardware
from whetstone_setup.environment import Plan
from whetstone_setup.process import SetupError, stop_all
from whetstone_setup.session import Session

TITLE = "Whetstone Setup"
_PAPER, _INK, _MUTED, _ACCENT, _LINE = "#ffffff", "#1a2027", "#5b6773", "#0b7a73", "#c9d0d7"


@functools.cache
def _root() -> tk.Tk:
    if sys.platform == "win32":  # Without this, Windows blurs the window on a dense screen.
        import ctypes

        ctypes.windll.user32.SetProcessDPIAware()
    root = tk.Tk(className="Whetstone")
    root.withdraw()
    root.title(TITLE)
    if sys.platform == "linux":  # Elsewhere Tk draws the system's own controls.
        _flat_style(root)
    return root


def _flat_style(root: tk.Tk) -> None:
    style = ttk.Style(root)
    style.theme_use("clam")
    edges = {"bordercolor": _LINE, "lightcolor": _PAPER, "darkcolor": _PAPER}
    style.configure(".", background=_PAPER, foreground=_INK, **edges)
    style.map(".", background=[("disabled", _PAPER)])
    style.configure("TButton", padding=(14, 6))
    style.map("TButton", background=[("active", "#eef0f4")], lightcolor=[], darkcolor=[])
    accent = dict.fromkeys(("background", *edges), _ACCENT)
    style.configure("Go.TButton", foreground=_PAPER, focuscolor=_PAPER, **accent)
    style.map("Go.TButton", None, **{name: [("disabled", _LINE), ("active", "#09665f")] for name in accent})
    style.configure("TEntry", padding=6)
    style.map("TEntry", bordercolor=[("focus !disabled", _ACCENT)], lightcolor=[])
    style.configure("TCombobox", padding=6)
    style.map("TCombobox", fieldbackground=[("readonly", _PAPER)], foreground=[("disabled", _MUTED)])
    style.configure("TProgressbar", **(accent | {"bordercolor": "#eef0f4"}), troughcolor="#eef0f4")


def available() -> bool:
    try:
        _root()
    except tk.TclError:
        return False
    return True


def confirm(question: str) -> bool:
    return messagebox.askokcancel(TITLE, question, parent=_root())


def inform(text: str) -> None:
    messagebox.showinfo(TITLE, text, parent=_root())


def complain(text: str) -> None:
    messagebox.showerror(TITLE, text, parent=_root())


def install(session: Session, *, fixed_folder: bool, embedded: bool) -> tuple[bool, bool]:
    """Whether Whetstone was installed, and whether the user asked to open it."""
    window = SetupWindow(_root(), session, fixed_folder=fixed_folder, embedded=embedded)
    _root().eval("tk::PlaceWindow . center")
    _root().mainloop()
    _root().destroy()
    _root.cache_clear()
    return window.installed, window.start


class SetupWindow(ttk.Frame):
    """Choose, see the size of the download, install. Nothing is written until the user goes on."""

    def __init__(self, root: tk.Tk, session: Session, *, fixed_folder: bool, embedded: bool) -> None:
        super().__init__(root, padding=28)
        self.installed = self.start = False
        self._session, self._fixed_folder, self._embedded = session, fixed_folder, embedded
        self._news: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._closing = False
        self._folder = tk.StringVar(self, str(session.folder.path))
        self._build = tk.StringVar(self, hardware.LABELS[session.build])
        self._lay_out(root)
        for variable in (self._folder, self._build):
            variable.trace_add("write", lambda *_: self._offer("", "Continue", self._plan))
        root.protocol("WM_DELETE_WINDOW", self._close)
        root.bind("<Return>", lambda _: self._go.invoke())
        root.bind("<Escape>", lambda _: self._close())
        self._offer(session.replacing(), "Continue", self._plan)
        self._poll()

    def _lay_out(self, root: tk.Tk) -> None:
        session, body = self._session, font.nametofont("TkDefaultFont")
        width = body.measure("0") * 66
        self.pack(fill="both", expand=True)
        self.columnconfigure(0, weight=1, minsize=width * 0.8)
        self.rowconfigure(7, weight=1, minsize=body.metrics("linespace") * 4)
        self.rowconfigure(6, minsize=40)  # The window keeps its height when the bar appears.
        root.iconphoto(True, tk.PhotoImage(master=self, file=session.release.path / "icon.png"))
        self._icon = tk.PhotoImage(master=self, file=session.release.path / "icon-small.png")

        def row(widget: tk.Widget, number: int, above: int) -> None:
            widget.grid(row=number, column=0, columnspan=2, sticky="new", pady=(above, 0))

        heading = f"  Install Whetstone {session.release.version}"
        large = (body.actual("family"), 17, "bold")
        row(ttk.Label(self, text=heading, font=large, image=self._icon, compound="left"), 0, 0)
        row(ttk.Label(self, text="Folder"), 1, 22)
        self._entry = ttk.Entry(self, textvariable=self._folder)
        self._entry.grid(row=2, column=0, sticky="ew", pady=(4, 0))
        self._browse = ttk.Button(self, text="Browse…", command=self._pick_folder)
        self._browse.grid(row=2, column=1, padx=(8, 0), pady=(4, 0))
        row(ttk.Label(self, text="Train on"), 3, 14)
        labels = [hardware.LABELS[build] for build in session.builds]
        self._builds = ttk.Combobox(self, textvariable=self._build, values=labels, state="readonly")
        row(self._builds, 4, 4)
        muted = _MUTED if sys.platform != "darwin" else "systemSecondaryLabelColor"
        row(ttk.Label(self, text=session.detected.reason, foreground=muted, wraplength=width), 5, 6)
        self._bar = ttk.Progressbar(self, maximum=100)
        row(self._bar, 6, 20)
        self._status = ttk.Label(self, wraplength=width)
        row(self._status, 7, 12)
        self._details = tk.Text(self, height=9, width=1, wrap="word", font="TkFixedFont", relief="flat")
        row(self._details, 8, 4)
        buttons = ttk.Frame(self)
        row(buttons, 9, 16)
        self._clock = ttk.Label(buttons, foreground=muted)
        self._clock.pack(side="left")
        self._go = ttk.Button(buttons, style="Go.TButton", default="active")
        self._go.pack(side="right")
        self._cancel = ttk.Button(buttons, text="Cancel", command=self._close)
        self._cancel.pack(side="right", padx=8)

    def _pick_folder(self) -> None:
        if picked := filedialog.askdirectory(parent=self, initialdir=Path.home()):
            self._folder.set(
                str(Path(picked, "" if Path(picked).name.lower() == "whetstone" else "Whetstone"))
            )

    def _enable(self, on: bool) -> None:
        for widget in (self._entry, self._browse, self._builds, self._go):
            fixed = self._fixed_folder and widget in (self._entry, self._browse)
            widget.state(["!disabled" if on and not fixed else "disabled"])

    def _offer(self, status: str, label: str, action: Callable[[], None]) -> None:
        self._enable(True)
        self._bar.stop()
        self._bar.grid_remove()
        self._details.grid_remove()
        self._clock["text"], self._status["text"] = "", status
        self._go.configure(text=label, command=action)

    def _show(self, text: str, done: float | None) -> None:
        self._status["text"] = text
        self._bar.stop()
        self._bar.configure(mode="indeterminate" if done is None else "determinate", value=100 * (done or 0))
        if done is None:
            self._bar.start(30)

    def _report(self, text: str, done: float | None) -> None:
        if self._closing:
            raise SetupError("Stopped.")
        self._news.put(lambda: self._show(text, done))

    def _work(self, status: str, task: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def run() -> None:
            try:
                outcome = functools.partial(then, task())
            except Exception as error:  # There may be no terminal to show a traceback in.
                outcome = functools.partial(self._failed, str(error))
            self._news.put(lambda: finish(outcome))

        def finish(outcome: Callable[[], None]) -> None:
            self._busy_since = None
            outcome()
            if self._closing:
                self.quit()

        self._enable(False)
        self._details.grid_remove()
        self._bar.grid()
        self._show(status, None)
        self._busy_since = time.monotonic()
        threading.Thread(target=run, daemon=True).start()

    def _poll(self) -> None:
        while not self._news.empty():
            self._news.get()()
        if self._busy_since:
            self._clock["text"] = "{}:{:02}".format(*divmod(int(time.monotonic() - self._busy_since), 60))
            if self._closing:
                stop_all()
        self.after(100, self._poll)

    def _plan(self) -> None:
        session, typed = self._session, self._folder.get()
        session.build = session.builds[self._builds.current()]

        def plan() -> Plan:
            session.move_to(typed)
            return session.plan()

        self._work("Working out the size of the download", plan, self._planned)

    def _planned(self, plan: Plan) -> None:
        def install() -> None:
            self._work("Starting", lambda: self._session.install(plan, self._report, ["pkexec"]), self._done)

        self._offer(f"{plan.describe()} {self._session.replacing()}", "Install", install)

    def _failed(self, message: str) -> None:
        summary, _, details = message.partition("\n\n")
        self._offer(summary, "Try again", self._plan)
        if details:
            self._details.configure(state="normal")
            self._details.replace("1.0", "end", details)
            self._details.configure(state="disabled")
            self._details.grid()

    def _done(self, advice: str) -> None:
        self.installed = True
        self._offer(
            f"Whetstone is installed, and passed a training step.\n{advice}", "Open Whetstone", self._open
        )
        self._enable(False)
        self._go.state(["!disabled"])
        self._cancel["text"] = "Close"
        if self._embedded:
            self.quit()

    def _open(self) -> None:
        self.start = True
        self.quit()

    def _close(self) -> None:
        if not self._busy_since:
            self.quit()
        elif confirm("Stop set-up? What has been downloaded is kept for the next attempt."):
            self._closing = True
            if not self._busy_since:  # The work ended while the question was open.
                self.quit()
