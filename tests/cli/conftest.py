import warnings

import pytest
from click.testing import CliRunner

from gradsight._cli import main


@pytest.fixture
def gradsight(monkeypatch):
    """Runs a command in this process, on a terminal 80 columns wide."""
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def invoke(*arguments, charset="utf-8"):
        runner = CliRunner(charset, env={"COLUMNS": "80", "FORCE_COLOR": None})
        return runner.invoke(main, [str(a) for a in arguments], catch_exceptions=False)

    return invoke
