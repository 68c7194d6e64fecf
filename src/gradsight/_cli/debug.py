"""`gradsight debug`."""

from gradsight._cli.script import run_script, script_command


@script_command
def debug(script: str, args: tuple[str, ...]) -> None:
    """Stop an unmodified script after its first training step, at a prompt.

    Commands can be piped in. Arguments after SCRIPT go to the script.
    """
    from gradsight._api.attachments import WHATEVER_TRAINS
    from gradsight._debugger.api import Debugger

    with Debugger(WHATEVER_TRAINS, None):
        run_script(script, args)
