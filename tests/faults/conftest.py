import multiprocessing

import pytest

from tests.cli.conftest import gradsight  # noqa: F401

PATIENCE = 60  # seconds, after which a child counts as stuck


class Child:
    """A job of jobs.py in a process of its own."""

    def __init__(self, context, job, *arguments):
        self._pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=job, args=(theirs.send, *arguments))
        self.process.start()
        theirs.close()

    def hear(self):
        assert self._pipe.poll(PATIENCE), "the child is stuck"
        return self._pipe.recv()

    def wait(self):
        """All else that it says before it ends."""
        said = []
        try:
            while True:
                said.append(self.hear())
        except EOFError:
            self.process.join()
        return said


@pytest.fixture
def start():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.faults.jobs"])  # imported once for all children
    children = []

    def start(job, *arguments):
        children.append(Child(context, job, *arguments))
        return children[-1]

    yield start
    for child in children:
        child.process.kill()
        child.process.join()
