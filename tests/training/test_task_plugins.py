"""A kind of label from a user's file."""

import csv
import sys
from pathlib import Path

import pytest
from support import assert_same_run, checkpoint, log_lines, main, train, write_photos

import models
from training.tasks import TASKS
from util.errors import UsageError

PLUGIN = """
import torch.nn.functional as F

from evaluation.metric import Metric
from training.tasks import Task, register_task


@register_task("grades")
class Grades(Task):
    metrics = [Metric("grades_off", higher_is_better=False)]

    def fit(self, labels):
        self.fitted = {"cuts": sorted(set(labels.numbers()[:, 0].tolist()))[:-1]}
        self.names = [f"above {cut:g}" for cut in self.fitted["cuts"]]

    def targets(self, labels):
        return labels.numbers() > self.fitted["cuts"]

    def loss(self, outputs, targets):
        return {"loss": F.binary_cross_entropy_with_logits(outputs, targets), "spread": outputs.std()}

    def figures(self, outputs, targets):
        return {"grades_off": ((outputs > 0).sum(1) - targets.sum(1)).abs().float().mean()}

    def predict(self, outputs):
        return {"grade": (outputs > 0).sum(1).tolist()}
"""


@pytest.fixture
def graded(tmp_path):
    """Folders named by grade, and the plugin, which is forgotten afterwards."""
    write_photos(tmp_path / "data", {"red": 12, "green": 12, "blue": 12})
    for grade, colour in enumerate(("red", "green", "blue")):
        (tmp_path / "data" / colour).rename(tmp_path / "data" / str(grade))
    Path("grades.py").write_text(PLUGIN)
    yield "--plugin grades.py --task grades --val_share 0.25"
    forget_plugin()


def forget_plugin():
    TASKS.added.clear()
    sys.modules.pop("grades", None)


def test_a_plugins_task_is_trained_scored_stored_and_predicted(graded):
    results = train("linprobe", "data", "run", f"{graded} --epochs 12 --eval_interval 12 --optimizer adamw --lr 0.1")
    assert results["grades_off"] == 0 and results["best"]["metric"] == "grades_off" and results["n"] == 9
    assert "train_spread" in log_lines("run")[0]
    card = models.load("run").card
    assert (card.task, card.fitted, card.class_names) == ("grades", {"cuts": [0, 1]}, ("above 0", "above 1"))
    main("predict", "--plugin grades.py --checkpoint run --input data --output found.csv")
    for file in ("found.csv", "run/predictions.csv"):
        rows = list(csv.DictReader(Path(file).read_text().splitlines()))
        assert len(rows) >= 9 and all(Path(row["path"]).parent.name == row["grade"] for row in rows)


def test_a_plugins_task_resumes_exactly_and_without_the_plugin_is_refused_by_name(graded):
    train("finetune", "data", "whole", graded)
    train("finetune", "data", "run", f"{graded} --max_steps 5")
    forget_plugin()
    for name, flags in [
        ("predict", "--checkpoint run --input data --output found.csv"),
        ("finetune", "--eval --finetune run --data_path data"),
    ]:
        with pytest.raises((UsageError, models.ModelError), match=r'needs the task "grades".*--plugin'):
            main(name, flags)
    with pytest.raises(UsageError, match=r"grades.*--plugin"):
        main("finetune", "--resume auto --output_dir run")
    assert "grades" not in sys.modules and "grades" not in TASKS
    train("finetune", "data", "run", f"{graded} --resume auto")
    assert_same_run("run", "whole")
    assert checkpoint("run")["task"]["task"] == "grades"
