import pytest

import gradsight as gs


@pytest.fixture
def watch(tmp_path):
    """`gs.watch` into a scratch folder, with all of every step. `watch.run()` loads that."""

    def start(*args, **options):
        return gs.watch(*args, **{"dir": tmp_path, "every": 1, "tensors": "*", **options})

    start.run = lambda **options: gs.load(tmp_path, **options)
    return start
