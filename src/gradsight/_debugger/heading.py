"""What is said each time that training stops."""

from gradsight._debugger.commands import View


def show_heading(view: View) -> None:
    stop = view.stop
    view.show("", f"Stopped after step {stop.step} of {stop.optimizer}.")
    if stop.origin:
        view.show(str(stop.origin))
