"""Progress bars for loading. They appear on a terminal only, and leave nothing behind."""

from rich.console import Console
from rich.progress import Progress, TaskID


class LoadingBars:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bars = Progress(console=console, transient=True, disable=not console.is_terminal)
        self._is_closed = False
        self._tasks: dict[str, TaskID] = {}

    def show(self, name: str, fraction: float) -> None:
        if self._is_closed:
            return
        if name not in self._tasks:
            self._bars.start()
            self._tasks[name] = self._bars.add_task(f"Loading {name}", total=1)
        self._bars.update(self._tasks[name], completed=fraction)

    def close(self) -> None:
        self._is_closed = True
        if self._bars.live.is_started:
            self._bars.stop()
