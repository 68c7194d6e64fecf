"""What launchers tell a process through its environment, before any framework is imported."""

import hashlib
import json
import os

from gradsight._core.launch import Launch

# By module: the functions whose first call shows that a process is about to train.
SIGNS_OF_TRAINING = {
    "torch": [
        "optim.Optimizer.__init__",
        "optim.Optimizer.__setstate__",
        "distributed.init_process_group",
        "autograd.backward",
    ],
    "keras": ["optimizers.Optimizer.__init__"],
    "tf_keras": ["optimizers.Optimizer.__init__"],
    "tensorflow": ["compat.v1.train.Optimizer.__init__"],
    "jax": ["grad", "value_and_grad"],
}


def launch(known: tuple[int, int] | None) -> Launch:
    """`known` is a rank and world size from a framework, which overrule the environment."""
    rank, world_size = known or _from_variables() or _from_tf_config() or (0, 1)
    if world_size == 1 or not 0 <= rank < world_size:
        return Launch()
    return Launch(rank, world_size, _job(), _number("TORCHELASTIC_RESTART_COUNT") or 0)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _from_variables() -> tuple[int, int] | None:
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    return None if rank is None or world_size is None else (rank, world_size)


def _from_tf_config() -> tuple[int, int] | None:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        chiefs, workers = (len(config["cluster"].get(role, ())) for role in ("chief", "worker"))
        first = {"chief": 0, "worker": chiefs}[config["task"]["type"]]
        return first + int(config["task"]["index"]), chiefs + workers
    except (KeyError, ValueError, TypeError, AttributeError):
        return None  # no cluster, or a task that does not train


def _job() -> str:
    """An id that all the ranks of one job share."""
    marks = [os.environ.get("TORCHELASTIC_RUN_ID", "none")]
    if marks == ["none"]:  # torchrun's own default. An id is better: the port may change on restart
        marks = [os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT")]
        if _from_tf_config():
            marks = [json.dumps(json.loads(os.environ["TF_CONFIG"])["cluster"], sort_keys=True)]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:8]
