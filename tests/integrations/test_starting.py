"""Modules, launchers, the workers that a script starts, and SIGTERM."""

import signal
import socket

import pytest

import gradsight as gs

pytestmark = pytest.mark.slow


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def ranks_of(dir):
    return [len(gs.load(dir, rank=rank).steps()) for rank in (0, 1)]


def test_a_module_runs_as_under_python_m(programs):
    programs.write("from tiny import *", "package/parts.py")
    programs.write(
        """
        import sys
        from .parts import step, tiny
        print(__name__, __package__, sys.argv[1:])
        both = tiny()
        for _ in range(3):
            step(*both)
        """,
        "package/__main__.py",
    )
    out, _ = programs.gradsight("run", "--dir", "a", "-m", "package", "--dir", "own")
    assert "__main__ package ['--dir', 'own']" in out
    assert gs.load(programs.folder / "a").steps() == [0, 1, 2]
    assert "No findings" in programs.gradsight("check", "-m", "package.__main__")[0]
    assert "no module 'package.no'" in programs.gradsight("run", "-m", "package.no", status=2)[1]


SPAWNING = """
import sys
import torch
import torch.distributed as dist
from tiny import step, tiny

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return "numba" in sys.modules

def worker(rank, store):
    dist.init_process_group("gloo", "file://" + store, rank=rank, world_size=2)
    model, optimizer = tiny()
    model = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(5):
        step(model, optimizer)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(worker, (sys.argv[2],), 2, start_method=sys.argv[1])
    loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="spawn")
    print("the loader paid:", bool(next(iter(loader))))
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_run_follows_the_workers_of_a_script(programs, method):
    programs.write(SPAWNING)
    out, err = programs.gradsight("run", "train.py", method, str(programs.folder / "store"))
    [dir] = (programs.folder / "runs").iterdir()
    assert ranks_of(dir) == [5, 5]
    assert gs.load(dir).stats(":input")["count"].tolist() == [2 * 16 * 4] * 5
    assert "the loader paid: False" in out
    assert out.count("Adam, step 4") == 1
    assert "gradsight:" not in err


def test_workers_that_train_alone_have_a_run_each(programs):
    programs.write(
        """
        import multiprocessing
        from tiny import step, tiny

        def train(width):
            both = tiny(width)
            for _ in range(width):
                step(*both)

        if __name__ == "__main__":
            for width in (3, 4):
                multiprocessing.get_context("fork").Process(target=train, args=[width]).start()
        """
    )
    programs.gradsight("run", "--dir", "a", "train.py")
    assert sorted(len(gs.load(programs.folder / x).steps()) for x in ("a", "a-2")) == [3, 4]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_run_follows_lightning(programs, strategy):
    programs.write(
        f"""
        import lightning, torch
        from tiny import tiny

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = tiny()[0]

            def training_step(self, x, _):
                return self.net(x).square().mean()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        if __name__ == "__main__":
            off = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
            trainer = lightning.Trainer(strategy="{strategy}", devices=2, max_steps=4, **off)
            trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(64, 4), 4))
        """
    )
    out, _ = programs.gradsight("run", "--dir", "a", "train.py")
    assert ranks_of(programs.folder / "a") == [4, 4]
    assert sorted(x.name for x in (programs.folder / "a/attempts").iterdir()) == [
        "attempt-0_rank-0.json",
        "attempt-0_rank-1.json",
    ]
    assert out.count("Adam, step 3") == 1


def test_accelerate_launch(programs):
    programs.write(
        """
        import accelerate, torch
        from tiny import tiny

        accelerator = accelerate.Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(*tiny())
        for _ in range(4):
            optimizer.zero_grad()
            accelerator.backward(model(torch.randn(8, 4)).square().mean())
            optimizer.step()
        accelerator.end_training()
        """
    )
    launch = "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"
    place = "--main_process_port", free_port()
    programs.python(*launch, *place, "-m", "gradsight", "run", "--dir", "a", "train.py")
    assert ranks_of(programs.folder / "a") == [4, 4]


ENDLESS = """
import itertools, signal, sys
import gradsight as gs
from tiny import step, tiny

with gs.watch(dir="a", every=1):
    stop = []
    if sys.argv[1:]:
        earlier = signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
        assert earlier is signal.SIG_DFL
    both = tiny()
    for count in itertools.count(1):
        step(*both)
        print(count, flush=True)
        if stop:
            sys.exit(7)
"""


@pytest.mark.parametrize(("args", "status"), [([], -signal.SIGTERM), (["handles it"], 7)])
def test_sigterm_loses_no_step_and_ends_the_process_as_it_would(programs, args, status):
    programs.write(ENDLESS)
    with programs.start("train.py", *args) as process:
        while int(process.stdout.readline()) < 40:
            pass
        process.terminate()
        finished = int(["40", *process.stdout.read().split()][-1])
    assert process.returncode == status
    assert gs.load(programs.folder / "a").steps()[:finished] == list(range(finished))
