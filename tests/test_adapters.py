"""The adapters, with the real libraries and in real runs."""

import json
import subprocess
import sys

import pytest

from tests.registry import toy

pytestmark = pytest.mark.slow

LIBRARIES = ["lightning", "optuna", "transformers"]

OPTUNA = """
    import optuna, sealbook
    from sealbook.optuna import SealbookCallback

    def objective(trial):
        x = trial.suggest_int("x", 0, 9)
        trial.report(99, step=0)
        if x == 2:
            raise optuna.TrialPruned
        return 6 / x

    callbacks = [SealbookCallback()]
    study = optuna.create_study()
    for x in (3, 2, 0):
        study.enqueue_trial({"x": x})
    study.optimize(objective, n_trials=3, catch=ZeroDivisionError, callbacks=callbacks)

    study = optuna.create_study(directions=["minimize", "maximize"])
    study.optimize(lambda trial: (1, 2), n_trials=1, callbacks=callbacks)
    study.set_metric_names(["cost", "gain"])
    trial = study.ask()
    trial.suggest_categorical("kind", [dict])
    trial.suggest_categorical("limit", [float("inf")])
    SealbookCallback(sealbook.current_job())(study, study.tell(trial, [3, 4]))
    """
LIGHTNING = """
    import pickle
    import {package} as lightning, torch, sealbook
    from sealbook.lightning import SealbookLogger

    class Model(lightning.LightningModule):
        def __init__(self, logger):
            super().__init__()
            self.save_hyperparameters()  # which puts the logger in every checkpoint
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("value", 100.0 * self.global_rank + self.global_step)
            self.logger.log_metrics(dict(text="1", none=None, many=torch.ones(2), one=torch.tensor(7)))
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    if __name__ == "__main__":
        logger = SealbookLogger({job}, save_dir={save_dir!r})
        logger = pickle.loads(pickle.dumps(logger))  # as a spawned rank gets it
        assert bool(logger._job) == bool({job})
        trainer = lightning.Trainer(
            accelerator="cpu", logger=logger, max_steps=3, log_every_n_steps=1, {options}
        )
        trainer.fit(Model(logger), torch.utils.data.DataLoader(torch.ones(8, 1)))
    """
TRANSFORMERS = """
    import sealbook, transformers
    from sealbook.transformers import SealbookCallback

    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
    args = transformers.TrainingArguments(
        "out", max_steps=4, logging_steps=2, save_steps=4, use_cpu=True, report_to="none", disable_tqdm=True
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), args, train_dataset=rows, callbacks=[SealbookCallback()]
    )

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if job := sealbook.current_job():
                job.log({"progress": job._running.progress}, state.global_step)

    trainer.add_callback(Watch())
    trainer.train()
    trainer.evaluate(rows)
    trainer.log({"text": "1", "none": None, "many": [1, 2]})
    trainer.state.is_world_process_zero = False
    trainer.log({"other_rank": 1})
    """


@pytest.fixture(autouse=True)
def offline_environment(monkeypatch, one_core):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def run_script_as_stage(lab, script):
    lab.write("data.py", toy.FILES["data.py"])
    lab.write("train.py", script)
    data = 'data = { load = "data.py:load", held_out = ["test"] }'
    lab.write("p.toml", f'name = "p"\n{data}\n[[stage]]\nname = "train"\nrun = "train.py"')
    lab.ok("run", "p.toml")
    lab.ok("audit")


def run_python(lab, *args):
    return subprocess.run([sys.executable, *args], cwd=lab.directory, capture_output=True, text=True)


def assert_runs_standalone(lab, *args):
    process = run_python(lab, *args)
    assert process.returncode == 0, process.stderr


def read_metric_history(lab, name):
    rows = lab.sql("SELECT step, value FROM metrics WHERE name = :name ORDER BY step", name=name)
    return [tuple(row.values()) for row in rows]


def get_metric_names(lab):
    return set(lab.column("SELECT name FROM metrics"))


def test_optuna_trials_are_recorded_however_they_end(lab):
    run_script_as_stage(lab, OPTUNA)
    rows = lab.sql("SELECT number, params, name, value FROM trials ORDER BY number, name")
    stringified_params = {"kind": "dict", "limit": "inf"}
    assert [(row["number"], json.loads(row["params"]), row["name"], row["value"]) for row in rows] == [
        (0, {"x": 3}, "value", 2),
        (1, {"x": 2}, "value", None),
        (2, {"x": 0}, "value", None),
        (3, {}, "value_0", 1),
        (3, {}, "value_1", 2),
        (4, stringified_params, "cost", 3),
        (4, stringified_params, "gain", 4),
    ]
    assert_runs_standalone(lab, "train.py")


def test_lightning_logs_from_rank_zero_and_its_checkpoint_outlives_the_job(lab):
    options = 'devices=2, strategy="ddp_fork"'
    run_script_as_stage(
        lab,
        LIGHTNING.format(
            package="lightning", job="sealbook.current_job()", save_dir="lightning_logs", options=options
        ),
    )
    assert read_metric_history(lab, "value") == [(0, 0), (1, 1), (2, 2)]
    assert read_metric_history(lab, "one") == [(None, 7)] * 3
    assert get_metric_names(lab) == {"value", "one", "epoch"}
    (checkpoint,) = lab.directory.glob("lightning_logs/*/checkpoints/*.ckpt")
    load = f"torch.load({str(checkpoint)!r}, weights_only=False)['hyper_parameters']['logger']"
    assert_runs_standalone(lab, "-c", f"import torch; {load}.log_metrics(dict(loss=1))")


def test_the_logger_works_with_pytorch_lightning_and_in_a_standalone_script(lab):
    run_script_as_stage(
        lab, LIGHTNING.format(package="pytorch_lightning", job=None, save_dir="lightning_logs", options="")
    )
    assert read_metric_history(lab, "value") == [(0, 0), (1, 1), (2, 2)]
    without_lightning = "import runpy, sys; sys.modules['lightning'] = None"
    assert_runs_standalone(lab, "-c", f"{without_lightning}; runpy.run_path('train.py', run_name='__main__')")
    assert len(list(lab.directory.glob("lightning_logs/*/checkpoints"))) == 2


def test_the_trainer_logs_by_global_step_and_reports_progress(lab):
    run_script_as_stage(lab, TRANSFORMERS)
    state = json.loads((lab.directory / "out/checkpoint-4/trainer_state.json").read_text())
    assert read_metric_history(lab, "loss") == [
        (entry["step"], entry["loss"]) for entry in state["log_history"]
    ]
    assert [step for step, _ in read_metric_history(lab, "loss") + read_metric_history(lab, "eval_loss")] == [
        2,
        4,
        4,
    ]
    assert read_metric_history(lab, "progress") == [(1, 0.25), (2, 0.5), (3, 0.75), (4, 1)]
    assert not get_metric_names(lab) & {"text", "none", "many", "other_rank"}
    assert_runs_standalone(lab, "train.py")


RESUMING = """
    import os, signal
    import lightning, sealbook, torch, transformers
    from lightning.pytorch.callbacks import ModelCheckpoint
    from sealbook.lightning import SealbookLogger
    from sealbook.transformers import SealbookCallback

    job = sealbook.current_job()
    LOSSES = [0.5, 0.1, 0.4, 0.6]

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def on_train_epoch_start(self):
            job.log({"started_epoch": self.current_epoch})
            if self.current_epoch == 2 and not job.resumed:
                job.snapshot()
                os.kill(os.getpid(), signal.SIGTERM)

        def training_step(self, batch):
            self.log("loss", LOSSES[self.current_epoch])
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class Trainer(transformers.Trainer):
        def evaluate(self, *args, **kwargs):
            return {"eval_loss": LOSSES[self.state.global_step - 1]}

    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    args = transformers.TrainingArguments(
        str(job.workdir / "out"), max_steps=4, eval_strategy="epoch", save_strategy="epoch",
        load_best_model_at_end=True, use_cpu=True, report_to="none", disable_tqdm=True,
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=[SealbookCallback()])
    trainer.train(resume_from_checkpoint=job.resumed)
    best_model = type(model).from_pretrained(job.workdir / "out/checkpoint-2")
    job.log({"has_best_weights": torch.equal(model.lm_head.weight, best_model.lm_head.weight)})

    best = ModelCheckpoint(monitor="loss", save_last=True)
    logger = SealbookLogger(save_dir=job.workdir)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, logger=logger, callbacks=[best])
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1, 1)), ckpt_path="last")
    job.log({"best_epoch": torch.load(best.best_model_path, weights_only=False)["epoch"]})
    assert SealbookLogger(save_dir=job.workdir).save_dir != trainer.logger.save_dir
    """


def test_both_trainers_keep_their_best_checkpoint_after_sigterm_and_a_move_to_another_cache(lab):
    lab.write("train.py", RESUMING)
    lab.write("p.toml", 'name = "p"\n[[stage]]\nname = "train"\nrun = "train.py"')
    assert "its process received SIGTERM" in lab.call("run", "p.toml").err
    lab.env["SEALBOOK_CACHE"] = str(lab.directory / "another cache")
    lab.ok("run", "p.toml")
    assert lab.column("SELECT status FROM attempts ORDER BY attempt_id") == ["interrupted", "done"]
    assert read_metric_history(lab, "best_epoch") == [(None, 1)]
    assert sorted(value for _, value in read_metric_history(lab, "started_epoch")) == [0, 1, 2, 2, 3]
    assert {value for _, value in read_metric_history(lab, "has_best_weights")} == {1}


def test_importing_sealbook_loads_none_of_the_libraries(lab):
    module_names = run_python(
        lab, "-c", "import sys; from sealbook import *; print(*sys.modules)"
    ).stdout.split()
    assert "sealbook" in module_names
    assert not {*LIBRARIES, "pytorch_lightning"} & set(module_names)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_missing_library_is_named_with_the_way_to_install_it(library, monkeypatch):
    for name in (library, "pytorch_lightning"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"sealbook.{library}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f'sealbook.{library} needs .* pip install "?{library}'):
        __import__(f"sealbook.{library}")
