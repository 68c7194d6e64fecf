"""Runs in a real S3 server on loopback, with made-up keys."""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path

import httpx
import pytest

import gradsight as gs
from gradsight._recording.sinks import upload
from gradsight._store import merging, remote
from gradsight._viewer.runs import Runs

pytestmark = pytest.mark.slow
KEY, SECRET = "made-up-key", "made-up-secret"


class Server:
    def __init__(self, program, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.command = [program, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", folder]
        self.command += ["--certs-dir", folder.parent / "certs"]

    def start(self):
        quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        env = os.environ | quiet | {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        self.process = subprocess.Popen(self.command, env=env, stderr=subprocess.DEVNULL)
        for _ in range(300):
            try:
                if httpx.get(
                    f"http://127.0.0.1:{self.port}/minio/health/cluster", trust_env=False
                ).is_success:
                    return
            except httpx.TransportError:
                time.sleep(0.1)
        pytest.fail("the S3 server did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    built = str(Path(__file__).parents[2] / "build/minio/bin")
    if not (program := shutil.which("minio", path=built) or shutil.which("minio")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no minio: `make minio`")
    server = Server(program, tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        settings = {
            "ACCESS_KEY_ID": KEY,
            "SECRET_ACCESS_KEY": SECRET,
            "EC2_METADATA_DISABLED": "true",
        }
        settings |= {
            "ENDPOINT_URL": f"http://localhost:{server.port}",
            "DEFAULT_REGION": "us-east-1",
        }
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("NO_PROXY", "localhost,127.0.0.1")
        patch.setattr(remote, "_FRESH", 0.2)
        server.start()
        yield server
        server.stop()


@pytest.fixture
def bucket(server):
    import fsspec

    fsspec.filesystem("s3").mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


def test_nothing_is_lost_while_the_server_is_away(server, bucket, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(merging, "FAN_IN", 3)
    both, losses, seen = tiny.tiny(), [], []

    def train(rounds):
        for _ in range(rounds):
            losses.extend(tiny.step(*both) for _ in range(5))
            watcher.flush()

    with gs.watch(dir=f"{bucket}/a", every=1, tensors="2.weight", tensorboard=True) as watcher:
        local = watcher._recorder._parquet.run
        for _ in range(12):
            train(1)
            time.sleep(0.3)
            if remote.located(watcher.dir).glob("records/*"):
                seen.append(gs.load(watcher.dir).steps())
        server.stop()
        train(8)  # which would never end if training waited
        time.sleep(1.5)
        server.start()
        train(2)
    assert any(seen)
    assert all(steps == list(range(len(steps))) for steps in seen)
    run = gs.load(f"{bucket}/a")
    assert run.scalars("loss")["value"].tolist() == losses
    assert run.tensor("2.weight", "weight", 70).shape == (1, 8)
    assert run.dir.glob("tensorboard/*tfevents*")
    assert len(run.dir.glob("records/*")) < 4
    assert not local.exists()
    assert list(tmp_path.iterdir()) == []


def test_every_command_reads_a_url(bucket, programs):
    programs.write(
        """
        import torch
        from tiny import step, tiny
        torch.manual_seed(0)
        both = tiny()
        for count in range(30):
            step(*both)
        both[0][0].bias.data[0] = float("nan")
        step(*both)
        """
    )
    url = f"{bucket}/runs/a"
    out, err = programs.gradsight("run", "--dir", url, "train.py")
    assert "non-finite" in out, err
    shown = json.loads(programs.gradsight("show", url, "--json")[0])
    assert (shown["dir"], shown["closed"]) == (url, True)
    assert gs.load(url).incidents()[0].batch[":input"].shape == (16, 4)
    assert not gs.diagnose(url).ok
    assert gs.compare(url, url).ok
    [answers] = Runs([Path(f"{bucket}/runs")]).current()
    assert (answers.name, answers.summary()["last_step"]) == ("a", 30)
    assert answers.idle_seconds() < 60


def test_ranks_need_no_shared_disk_and_a_restart_is_a_new_attempt(bucket, tiny, monkeypatch):
    def train():
        both = tiny.tiny()
        with gs.watch(both[0], dir=f"{bucket}/a"):
            for _ in range(3):
                tiny.step(*both)

    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        train()
    assert gs.load(f"{bucket}/a").stats(":input")["count"].tolist() == [2 * 64] * 3
    with pytest.warns(gs.GradsightWarning, match="this is attempt 1"):
        train()


def test_events_go_to_a_url(bucket, tiny, tmp_path):
    both = tiny.tiny()
    with gs.watch(dir=tmp_path, tensorboard=f"{bucket}/logs"):
        tiny.step(*both)
    [file] = remote.located(f"{bucket}/logs").glob("gradsight/*tfevents*")
    assert b"weight_grad/0.weight" in file.read_bytes()


def test_the_local_copy_stays_if_the_server_never_returns(server, bucket, tiny, monkeypatch):
    monkeypatch.setattr(upload, "PATIENCE", 1.0)
    both, watcher = tiny.tiny(), gs.watch(dir=f"{bucket}/a")
    tiny.step(*both)
    server.stop()
    with pytest.warns(gs.GradsightWarning, match="The whole run is in") as caught:
        watcher.close()
    local = Path(str(caught[0].message).split("'")[3])
    assert gs.load(local).steps() == [0]
    shutil.rmtree(local)
    server.start()


@pytest.mark.parametrize("argument", ["dir", "tensorboard"])
def test_a_url_that_cannot_be_served_is_refused(server, argument, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refusals = {
        "az://a/b": "pip install adlfs",
        "nowhere://a": "a URL that fsspec knows",
        "s3://absent/a": "bucket exists",
    }
    for url, words in refusals.items():
        with pytest.raises(gs.GradsightError, match=words):
            gs.watch(**{argument: url})
    assert list(tmp_path.iterdir()) == []
