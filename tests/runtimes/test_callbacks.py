"""Real trainers are quiet when healthy, and their callbacks log findings to the run's own loggers."""

import json
from pathlib import Path

import pytest
from harness import script, watch
from whynan.summary import read_events

PRELUDE = """import json, os, sys, torch, tiny_trainers as tiny
# TensorBoard then does not load TensorFlow, which takes seconds.
sys.modules["tensorboard.compat.notf"] = type(sys)("notf")
store = os.environ["MLFLOW_TRACKING_URI"] = f"file://{os.getcwd()}/mlruns"
os.environ.update({f"WANDB_{name}DIR": os.getcwd() for name in ("", "CACHE_", "CONFIG_", "DATA_")})
"""
# Prints what W&B and MLflow hold of the run.
READ_BACK = """
        import mlflow, wandb
        in_wandb = {key: wandb.run.summary[key] for key in wandb.run.summary.keys() if "whynan" in key}
        wandb.finish()
        wandb.teardown()
        client = mlflow.MlflowClient(store)
        [run] = client.search_runs([one.experiment_id for one in client.search_experiments()])
        counts = client.get_metric_history(run.info.run_id, "whynan/findings")
        print(json.dumps([in_wandb, run.data.tags, [(count.step, count.value) for count in counts]]))
"""


def run_program(body, mode="native"):
    report = watch(script(body, prelude=PRELUDE), mode, framework="trainers")
    return report, json.loads(report["stdout"].splitlines()[-1])


@pytest.mark.parametrize("kind", ["trainer", "lora", "sft", "dpo", "lightning"])
def test_a_healthy_run_is_healthy(kind):
    steps = "tiny.fit()" if kind == "lightning" else f"tiny.{kind}().train()"
    report, shown = run_program(f"print({steps}.global_step)")
    assert (report["verdict"], report["findings"], report["unwatched"]) == ("healthy", [], [])
    assert report["steps"] == shown >= 20


def assert_logged(in_wandb, tags, counts, cause, bad_step):
    values = [
        (event.step, value)
        for file in sorted(Path().rglob("events.out.tfevents.*"))
        if "wandb" not in file.parts
        for event in read_events(file).events
        for value in event.values
    ]
    texts = {
        value.tag.removesuffix("/text_summary"): value.tensor.item().decode()
        for _, value in values
        if value.plugin == "text"
    }
    for logged in (in_wandb, tags, texts):
        assert logged["whynan/verdict"] == "fault"
        assert logged["whynan/finding_1"].startswith(f"fault ({cause})") and "whynan/finding_2" not in logged
    assert in_wandb["whynan/findings"] == 1
    for chart in (
        counts,
        [(step, value.simple_value) for step, value in values if value.tag == "whynan/findings"],
    ):
        assert bad_step <= min(step for step, count in chart if count == 1) <= bad_step + 2


def test_the_callback_for_trainer():
    _, logged = run_program(
        """
        from whynan.transformers import WhynanCallback
        trainer = tiny.trainer(report_to=["tensorboard", "wandb", "mlflow"], max_steps=10)
        spoil = lambda module, inputs, output: output.sqrt() if trainer.state.global_step == 4 else output
        trainer.model.model.norm.register_forward_hook(spoil)
        trainer.add_callback(callback := WhynanCallback(trainer))
        trainer.train()
        assert callback.run.verdict == "fault"
        """
        + READ_BACK,
        None,
    )
    assert_logged(*logged, "sqrt-of-negative", 4)


def test_the_callback_for_lightning():
    _, logged = run_program(
        """
        from lightning.pytorch import loggers
        from whynan.lightning import WhynanCallback
        own = [loggers.TensorBoardLogger("logs"), loggers.WandbLogger(offline=True)]
        loggers.mlflow._MLFLOW_AVAILABLE = True  # it looks for the full package, and needs only the client
        own += [loggers.MLFlowLogger(tracking_uri=store), loggers.CSVLogger("tables")]
        tiny.fit(4, logger=own, callbacks=[WhynanCallback()], max_steps=10)
        """
        + READ_BACK,
        None,
    )
    assert_logged(*logged, "sqrt-of-negative", 4)
    assert "whynan/findings" in next(Path("tables").rglob("metrics.csv")).read_text()


def test_a_fit_that_raises_ends_its_watch_and_a_failing_logger_stops_nothing():
    _, outcome = run_program(
        """
        import pickle, whynan
        from lightning.pytorch import loggers
        from whynan.lightning import WhynanCallback
        class Full(loggers.CSVLogger):
            def log_metrics(self, metrics, step=None):
                if "whynan/findings" in metrics:
                    raise OSError("no space left")
        callback = WhynanCallback(stop_on_fault=True)
        try:
            tiny.fit(4, logger=Full("tables"), callbacks=[callback])
        except whynan.StoppedOnFault:
            ops = callback.run.to_dict()["ops"]
            torch.ones(2).exp()
            assert pickle.loads(pickle.dumps(callback)).run is None
            print(json.dumps([callback.run.verdict, callback.run.to_dict()["ops"] - ops]))
        """,
        None,
    )
    assert outcome == ["fault", 0]
