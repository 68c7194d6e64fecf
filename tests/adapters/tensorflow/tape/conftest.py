import pytest

import gradsight as gs


@pytest.fixture
def watch(tmp_path):
    """`gs.watch` into a scratch folder, at every step. `watch.run()` loads what it wrote."""

    def start(*args, **options):
        return gs.watch(*args, **{"dir": tmp_path / "run", "every": 1, **options})

    start.run = lambda **options: gs.load(tmp_path / "run", **options)
    return start
