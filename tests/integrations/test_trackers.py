"""W&B offline and MLflow on a SQLite file, beside the program's own logging."""

import json
import sqlite3

import pytest

import gradsight as gs

pytestmark = pytest.mark.slow
_BLOCK, _HEADER = 32768, 7


def wandb_log(folder):
    """The rows and the summary of an offline run, whose file is a LevelDB log of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, pending, rows, summary = path.read_bytes(), _HEADER, b"", [], {}
    while at + _HEADER <= len(data):
        if (left := _BLOCK - at % _BLOCK) < _HEADER:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + _HEADER : at + _HEADER + length], at + _HEADER + length
        if kind in (1, 4):  # a whole record, or its last part
            record, pending = Record.FromString(pending), b""
            if record.HasField("history"):
                rows.append({"_step": record.history.step.num} | items(record.history.item))
            summary |= items(record.summary.update)
    return rows, summary


def items(listed):
    return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in listed}


def mlflow_metric(folder, key):
    with sqlite3.connect(folder / "mlflow.db") as database:
        query = "SELECT step, value FROM metrics WHERE key = ? ORDER BY step"
        return database.execute(query, [key]).fetchall()


def recorded_losses(folder):
    return list(gs.load(folder / "a").scalars("loss")[["step", "value"]].itertuples(False, None))


@pytest.mark.parametrize("ending", ["wandb.finish()", ""])
def test_both_get_every_step_and_the_programs_own_rows_stay(programs, ending):
    programs.write(
        f"""
        import mlflow, wandb
        from tiny import step, tiny
        wandb.init()
        mlflow.set_tracking_uri("sqlite:///mlflow.db")
        with mlflow.start_run():
            both = tiny()
            for count in range(30):
                loss = step(*both)
                if count % 10 == 9:
                    wandb.log({{"loss": loss}}, step=count // 10)
                    mlflow.log_metric("loss", loss, step=count // 10)
        {ending}
        """
    )
    _, err = programs.gradsight(
        "run", "--dir", "a", "--log-to", "wandb", "--log-to", "mlflow", "train.py"
    )
    assert "gradsight:" not in err
    losses, (rows, summary) = recorded_losses(programs.folder), wandb_log(programs.folder)
    own = [(i, losses[10 * i + 9][1]) for i in range(3)]
    assert [(row["_step"], row["loss"]) for row in rows if "loss" in row] == own
    assert (
        sorted((x["gradsight/step"], x["gradsight/loss"]) for x in rows if "gradsight/loss" in x)
        == losses
    )
    assert mlflow_metric(programs.folder, "loss") == own
    assert mlflow_metric(programs.folder, "gradsight/loss") == losses

    norms = gs.load(programs.folder / "a").stats("2.*", "weight_grad").groupby("step")["norm"]
    expected, key = (
        norms.apply(lambda x: (x**2).sum() ** 0.5).tolist(),
        "gradsight/grad_norm_by_block/2",
    )
    assert [value for _, value in mlflow_metric(programs.folder, key)] == pytest.approx(expected)
    curve = sorted((row["gradsight/blocks/step"], row[key]) for row in rows if key in row)
    assert [value for _, value in curve] == pytest.approx(expected)
    assert {"gradsight/page", "gradsight/findings"} <= {key.split(".")[0] for key in summary}
    for pattern in (
        "wandb/offline-run-*/files/media/html/**/*.html",
        "mlruns/**/gradsight/run.html",
    ):
        assert "gradsight-data" in next(programs.folder.glob(pattern)).read_text()


def test_under_lightning_the_loggers_runs_are_found(programs):
    programs.write(
        """
        import lightning, torch
        from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
        from tiny import tiny

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = tiny()[0]

            def training_step(self, x, _):
                self.log("own", loss := self.net(x).square().mean())
                return loss

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        loggers = [WandbLogger(), MLFlowLogger(tracking_uri="sqlite:///mlflow.db")]
        trainer = lightning.Trainer(logger=loggers, max_steps=10, log_every_n_steps=5)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(64, 4), 4))
        """
    )
    programs.gradsight("run", "--dir", "a", "--log-to", "wandb", "--log-to", "mlflow", "train.py")
    rows, losses = wandb_log(programs.folder)[0], recorded_losses(programs.folder)
    assert [(x["_step"], x["trainer/global_step"]) for x in rows if "own" in x] == [(0, 4), (1, 9)]
    assert sum("gradsight/loss" in row for row in rows) == len(losses) == 10
    assert mlflow_metric(programs.folder, "gradsight/loss") == losses


def test_a_failing_tracker_and_one_with_no_run_cost_a_warning_each(programs):
    programs.write(
        """
        import mlflow
        import gradsight as gs
        from tiny import step, tiny
        mlflow.set_tracking_uri("sqlite:///mlflow.db")
        mlflow.delete_run(mlflow.start_run().info.run_id)
        both = tiny()
        with gs.watch(dir="a", log_to=["mlflow", "wandb"]):
            for _ in range(50):
                step(*both)
        """
    )
    _, err = programs.python("train.py")
    assert err.count("gradsight: cannot log to mlflow") == 1
    assert err.count("found no open run. Call wandb.init()") == 1
    assert len(recorded_losses(programs.folder)) == 50


def test_tensorboard_keeps_our_loss_apart_and_drops_what_a_restart_repeats(tiny, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    def train(start, end):
        both = tiny.tiny()
        with gs.watch(dir=tmp_path / str(start), tensorboard=tmp_path / "logs", start_step=start):
            for _ in range(start, end):
                tiny.step(*both)

    train(0, 10)
    with SummaryWriter(tmp_path / "logs") as writer:
        writer.add_scalar("loss", 99, 7)
    train(5, 8)
    own, ours = (
        EventAccumulator(str(tmp_path / x)).Reload().Scalars("loss")
        for x in ("logs", "logs/gradsight")
    )
    assert [(x.step, x.value) for x in own] == [(7, 99)]
    assert [x.step for x in ours] == list(range(8))


def test_an_unknown_tracker_is_refused(tmp_path):
    with pytest.raises(gs.GradsightError, match="log_to= takes 'wandb', 'mlflow'"):
        gs.watch(dir=tmp_path / "a", log_to="comet")
    assert not (tmp_path / "a").exists()
