from pathlib import Path

import numpy as np
import pytest

import gradsight as gs
from tests.adapters.torch.test_ranks import torchrun
from tests.incidents import ranks_program

pytestmark = pytest.mark.slow


def test_the_rank_with_the_bad_batch_is_named_and_no_collective_is_added(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    done = torchrun(tmp_path, ranks_program.__file__)
    assert done.returncode == 0, done.stderr
    for engine in ("ddp", "fsdp"):
        run = gs.load(tmp_path / engine)
        [incident] = run.incidents()
        assert (incident.step, incident.examples, incident.finding.name) == (1, [2], ":input")
        assert incident.finding.message.startswith("On rank 1")
        assert incident.batch[":input"].shape == (4, 3)
        assert incident.reproduced == (engine == "ddp") != ("sharded" in incident.finding.message)
        assert incident.finding in gs.diagnose(run).findings
        whole = np.linalg.norm(run.stats(kind="weight_grad").query("step == 0").norm)
        assert run.scalars("grad_norm").value[0] == pytest.approx(whole)
