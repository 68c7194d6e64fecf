"""Reads commands until one lets training go on."""

from gradsight._debugger.stop import Resume, Stop


class Prompt:
    """One for a debugger's whole life, so that history lasts."""

    def interact(self, stop: Stop) -> Resume:
        raise NotImplementedError
