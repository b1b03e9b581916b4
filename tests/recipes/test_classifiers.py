import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn import metrics
from sklearn.linear_model import Ridge
from support import REFERENCE, checkpoint, hub_folder, log_lines, main, train, write_photos
from torchvision import datasets, transforms

import models
from evaluation.classification import judge, summarise
from evaluation.probes import RIDGE, ridge_accuracy
from models.fastnet import FastNet
from training.lr_find import suggest_rate
from training.plan import Plan
from training.tasks import single
from util.errors import UsageError

QUICK = "--epochs 2 --warmup_epochs 0 --batch_size 8 --precision fp32"


@pytest.fixture(scope="module")
def pretrained(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained") / "run"
    train("pretrain", photos, folder, "--mean 0.4 --std 0.3")
    return folder / "checkpoint-last.pth"


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_scikit_learn(seed):
    torch.manual_seed(seed)
    labels, logits = torch.randint(7, (40,)), torch.randn(40, 9)  # two classes never occur,
    logits[:, [0, 8]] -= 100  # and two are never predicted
    scores, confusion = summarise(judge(logits, labels), labels, "abcdefghi")
    predicted, every = logits.argmax(1), list(range(9))
    macro = metrics.precision_recall_fscore_support(labels, predicted, average="macro", zero_division=0)
    each = metrics.precision_recall_fscore_support(labels, predicted, labels=every, zero_division=0)
    for index, name in enumerate(("precision", "recall", "f1")):
        assert scores[name] == pytest.approx(100 * macro[index])
        assert [entry[name] for entry in scores["per_class"].values()] == pytest.approx(100 * each[index])
    assert scores["acc1"] == pytest.approx(100 * metrics.accuracy_score(labels, predicted))
    assert scores["acc5"] == pytest.approx(100 * metrics.top_k_accuracy_score(labels, logits, k=5, labels=every))
    assert scores["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())
    assert confusion.tolist() == metrics.confusion_matrix(labels, predicted, labels=every).tolist()


def test_the_quick_probe_matches_scikit_learns_ridge():
    torch.manual_seed(0)
    labels = torch.randint(4, (300,))
    features = torch.randn(300, 10) + 0.7 * torch.eye(4, 10)[labels]
    standard = (features - features[:100].mean(0)) / features[:100].std(0)
    predicted = Ridge(RIDGE * 100).fit(standard[:100], torch.eye(4)[labels[:100]]).predict(standard[100:]).argmax(1)
    expected = 100 * metrics.accuracy_score(labels[100:], predicted)
    assert ridge_accuracy(features[:100], labels[:100], features[100:], labels[100:]) == pytest.approx(expected)


@pytest.mark.plots
def test_fine_tuning_takes_everything_from_the_checkpoint_and_says_so(pretrained, photos, capsys):
    results = main(
        "finetune",
        f"--config quickstart --finetune {pretrained} --data_path {photos} {QUICK} "
        "--epochs 5 --lr 1e-2 --input_size 24 16",
    )
    shown, model = capsys.readouterr().out, models.load(results["output_dir"])
    assert (
        "resized: pos_embed" in shown
        and "new: fc_norm.weight, fc_norm.bias, head.weight" in shown
        and "dropped: mask_token" in shown
    )
    assert (model.config.embed_dim, model.config.input_size, model.card.mean) == (16, (24, 16), (0.4,) * 3)
    assert model.card.class_names == ("blue", "green", "red") and results["acc1"] == 100 and results["n"] == 13
    assert Image.open(Path(results["output_dir"]) / "confusion.png")
    assert Image.open(Path(results["output_dir"]) / "curves.png").width >= 600


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model vit_base_patch16", "embed_dim is 16 there, not 768"),
        ("--model resnet18", "contradicts"),
        ("--num_heads 4", "num_heads is 2 there"),
        ("--no_k_bias_in_vit", "no_k_bias_in_vit is False there"),
        ("--mean 0.5 --std 0.5", "contradict"),
        ("--nb_classes 1000", "has 3 classes"),
        ("--in_chans 1 --eval", "in_chans is 3 there"),
        ("--eval", "no classification head"),
        ("--best_metric acc", 'Did you mean "acc'),
    ],
)
def test_contradictions_are_refused(flags, message, pretrained, photos):
    with pytest.raises(UsageError, match=message):
        main("finetune", f"--finetune {pretrained} --data_path {photos} {QUICK} {flags}")


def test_eval_needs_weights_and_repeats_a_runs_metrics_at_any_batch_size(photos):
    with pytest.raises(UsageError, match="--eval needs weights"):
        train("finetune", photos, "run", "--eval")
    results = train("finetune", photos, "run", "--cls_token")
    for source in ("--resume", "--finetune"):
        again = main(
            "finetune", f"--eval {source} run/checkpoint-last.pth --data_path {photos} --batch_size 5 --precision fp32"
        )
        assert (again["acc1"], again["n"]) == (results["acc1"], 13) and again["loss"] == pytest.approx(
            results["loss"], rel=1e-5
        )
    with pytest.raises(UsageError, match="global_pool is False there"):
        main("finetune", f"--eval --resume run/checkpoint-last.pth --data_path {photos} --global_pool")


def test_the_average_is_scored_saved_and_loadable(photos):
    results = train("finetune", photos, "run")
    assert results["ema_loss"] != results["loss"]
    average = models.load("run", weights="model_ema").state_dict()
    assert torch.equal(average["head.weight"], checkpoint("run")["model_ema"]["head.weight"])


def test_a_head_for_other_classes_is_replaced_even_when_their_count_is_the_same(photos, tmp_path, capsys):
    train("finetune", photos, "first", "--max_steps 1")
    write_photos(tmp_path / "pets", {"cat": 5, "dog": 5, "eel": 5})
    main("finetune", f"--finetune first --data_path pets {QUICK} --max_steps 1")
    assert "new: head.weight, head.bias" in capsys.readouterr().out


def test_the_originals_fine_tuning_command_line_runs_on_its_weights(photos):
    flags = (
        f"--finetune {REFERENCE}/mae_no_k_bias/checkpoint.pth --no_k_bias_in_vit --batch_size 8 "
        "--accum_iter 2 --epochs 1 "
        "--input_size 32 --drop_path 0.1 --clip_grad 1 --weight_decay 0.05 --blr 5e-4 --layer_decay 0.65 --min_lr 1e-6 "
        "--warmup_epochs 0 --color_jitter 0.4 --aa rand-m9-mstd0.5-inc1 --smoothing 0.1 --reprob 0.25 --remode pixel "
        "--recount 1 --resplit --mixup 0.8 --cutmix 1.0 --cutmix_minmax 0.2 0.8 --mixup_prob 1 --mixup_switch_prob 0.5 "
        f"--mixup_mode batch --global_pool --nb_classes 3 --dist_eval --pin_mem --data_path {photos}"
    )
    assert main("finetune", f"{flags} --num_heads 2")["steps"] == 3


def test_train_images_is_a_seeded_balanced_subset(photos, monkeypatch):
    seen, fit = [], Plan.train
    monkeypatch.setattr(Plan, "train", lambda *a: (seen.append(a[3].images), fit(*a))[1])
    for name, seed in enumerate((0, 0, 1)):
        train("finetune", photos, name, f"--train_images 9 --max_steps 1 --seed {seed}")
    assert seen[0].labels.tolist() == [0] * 3 + [1] * 3 + [2] * 3
    assert seen[0].lasting_names() == seen[1].lasting_names() != seen[2].lasting_names()


@pytest.mark.parametrize("flags", ["", "--cache_features"])
def test_the_probe_leaves_the_encoder_bit_identical(flags, pretrained, photos):
    results = main(
        "linprobe",
        f"--finetune {pretrained} --data_path {photos} {QUICK} --epochs 25 --lr 5 "
        f"--eval_interval 25 --output_dir run {flags}",
    )
    before, after = torch.load(pretrained)["model"], checkpoint("run")["model"]
    assert all(torch.equal(value, before[key]) for key, value in after.items() if not key.startswith("head."))
    assert results["acc1"] > 90 and "head.0.running_mean" in after
    assert main("linprobe", f"--eval --resume run --data_path {photos} --precision fp32")["loss"] == pytest.approx(
        results["loss"], abs=1e-4
    )


def test_cached_features_are_reused_only_for_the_same_weights_and_files(pretrained, tmp_path, capsys):
    write_photos(tmp_path / "big/train", {"red": 4, "blue": 4}, size=(80, 80))
    write_photos(tmp_path / "big/val", {"red": 2, "blue": 2}, size=(80, 80), seed=1)

    def computed(flags=""):
        main("linprobe", f"--config small_data --finetune {pretrained} --data_path big {QUICK} {flags}")
        return capsys.readouterr().out.count("features: computing")

    assert [computed(), computed("--lr 0.5 --seed 3"), computed("--global_pool")] == [2, 0, 2]
    shutil.copy("big/val/blue/000.png", "big/val/red/000.png")
    assert computed() == 1
    for file in Path(os.environ["XDG_CACHE_HOME"]).rglob("features-*"):
        file.write_bytes(file.read_bytes()[:100])
    assert computed() == 2


@pytest.mark.hub
def test_a_timm_name_is_fine_tuned_and_probed_with_its_statistics_frozen(photos):
    import timm

    hub_folder("timm/resnet18.a1_in1k")
    flags = f"--finetune timm/resnet18.a1_in1k --data_path {photos} --input_size 32 {QUICK} --max_steps 2"
    assert main("finetune", flags)["steps"] == 2
    after = checkpoint(main("linprobe", flags)["output_dir"])["model"]
    before = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    assert all(torch.equal(value, before[key]) for key, value in after.items() if not key.startswith("fc."))


def test_early_stopping_ends_on_the_best_weights(photos, monkeypatch):
    script, score = iter([50.0, 70.0, 60.0, 70.0, 70.0, 70.0]), single.summarise
    monkeypatch.setattr(single, "summarise", lambda *a: (score(*a)[0] | {"f1": next(script)}, score(*a)[1]))
    results = train("finetune", photos, "run", "--epochs 9 --patience 2 --best_metric f1 --no_model_ema")
    assert (results["stopped_by"], len(log_lines("run")), checkpoint("run", "best")["epoch"]) == ("patience", 4, 1)
    torch.testing.assert_close(checkpoint("run")["model"], checkpoint("run", "best")["model"], rtol=0, atol=0)
    assert results["loss"] == log_lines("run")[1]["loss"]
    assert (
        train("finetune", photos, "run", "--epochs 9 --patience 2 --best_metric f1 --no_model_ema --resume auto")[
            "steps"
        ]
        == 24
    )


def test_with_patience_a_run_that_reaches_its_last_epoch_also_ends_on_the_best_weights(photos, monkeypatch):
    script, score = iter([70.0, 60.0, 70.0]), single.summarise
    monkeypatch.setattr(single, "summarise", lambda *a: (score(*a)[0] | {"acc1": next(script)}, score(*a)[1]))
    assert train("finetune", photos, "run", "--patience 5 --no_model_ema")["loss"] == log_lines("run")[0]["loss"]


def test_the_originals_fine_tuning_checkpoint_resumes_with_each_moment_on_its_own_tensor():
    saved = models.loading.open_source(REFERENCE / "vit_global_pool/checkpoint.pth")
    groups = {}  # as the original numbers them: by (layer, decays), in order of first appearance
    for key, value in saved["model"].items():
        layer = key.split(".")[1] if key.startswith("blocks") else key.startswith(("head", "fc_norm"))
        groups.setdefault((layer, value.ndim > 1 and "." in key), []).append(value)
    ordered = [value for group in groups.values() for value in group]
    state = {n: {"step": 9, "exp_avg": value, "exp_avg_sq": value * 0 + 1e3 * n} for n, value in enumerate(ordered)}
    torch.save(saved | {"optimizer": {"state": state, "param_groups": [{"params": list(state)}]}}, "original.pth")
    write_photos(Path("seven"), dict.fromkeys("abcdefg", 2))
    main(
        "finetune",
        "--resume original.pth --num_heads 2 --data_path seven --batch_size 7 --max_steps 9 --output_dir run",
    )
    after = checkpoint("run")["optimizer"]["state"]
    assert [round(after[n]["exp_avg_sq"].mean().item() / 999) for n in after] == list(state) and after[0]["step"] == 10


def test_the_best_loss_is_the_lowest(photos):
    train("finetune", photos, "run", "--epochs 3 --best_metric loss")
    assert checkpoint("run", "best")["epoch"] == min(log_lines("run"), key=lambda line: line["loss"])["epoch"]


def test_lr_find_plots_suggests_and_saves_nothing(photos):
    results = train("finetune", photos, "run", "--lr_find --mixup 0 --cutmix 0")
    assert (
        1e-4 < results["suggested_lr"] < 1
        and Image.open("run/lr_find.png")
        and not list(Path("run").glob("checkpoint*"))
    )
    assert suggest_rate([10.0**n for n in range(-8, 3)], [(n + 3) ** 2 for n in range(-8, 3)])[0] == pytest.approx(1e-4)


def assert_every_tensor_is_trained(folder):
    """Colours are so easy that one layer alone learns them."""
    moments = [
        state.get("exp_avg", state.get("momentum_buffer"))
        for state in checkpoint(folder)["optimizer"]["state"].values()
    ]
    trainable = [parameter for parameter in models.load(folder).parameters() if parameter.requires_grad]
    assert sorted(moment.shape for moment in moments if moment.any()) == sorted(each.shape for each in trainable)


@pytest.mark.parametrize(
    "flags",
    [
        "--config quickstart --widths 8 8",
        "--model test_convnext --optimizer adamw --lr 1e-3 --input_size 32",
    ],
)
def test_cifar_trains_its_own_networks_and_timms(flags, photos):
    results = main("cifar", f"--data_path {photos} {QUICK} {flags}")
    logits = models.load(results["output_dir"])(torch.zeros(2, 3, 32, 32))
    assert logits.shape == (2, 3) and ("acc1_flips" in results) == ("quickstart" in flags)
    assert results["acc1"] > 90
    assert_every_tensor_is_trained(results["output_dir"])


def test_cifars_default_resnet_learns_the_colours_in_one_epoch(photos):
    results = main("cifar", f"--data_path {photos} {QUICK} --epochs 1 --lr 1e-2 --shift 0 --mean 0.5 --std 0.5")
    held_out = datasets.ImageFolder(photos / "val", transforms.ToTensor())
    images, labels = next(iter(torch.utils.data.DataLoader(held_out, 13)))
    model = models.load(results["output_dir"]).train()  # running statistics lag behind so short a run
    assert model.config.model == "resnet18_cifar" and torch.equal(model(2 * images - 1).argmax(1), labels)
    assert_every_tensor_is_trained(results["output_dir"])


def test_resnet18_has_the_cifar_stem_and_its_published_size():
    model = models.build(models.NamedNetConfig(model="resnet18_cifar", input_size=32, nb_classes=10))
    assert sum(p.numel() for p in model.parameters()) == 11_173_962
    assert model.forward_features(torch.zeros(2, 3, 32, 32)).shape[2:] == (4, 4)


def test_fastnets_stem_whitens_and_its_convolutions_start_as_the_identity():
    torch.manual_seed(0)
    model = FastNet(models.NamedNetConfig(model="fastnet", input_size=16, nb_classes=2, widths=(32,)))
    images = torch.randn(64, 1, 16, 16) + 0.5 * torch.randn(64, 3, 16, 16)
    model.fit_whitening(images)
    outputs = torch.nn.functional.conv2d(images, model.whiten.weight)
    flat = outputs[:, :12].transpose(0, 1).flatten(1)
    torch.testing.assert_close(flat @ flat.T / flat.shape[1], torch.eye(12), rtol=0, atol=0.01)
    torch.testing.assert_close(model.stages[0][0](outputs)[:, :24], outputs)


def test_test_time_flips_give_a_mirrored_set_the_same_loss(photos, tmp_path):
    results = train("cifar", photos, "run")
    shutil.copytree(photos, "mirrored")
    for file in Path("mirrored/val").rglob("*.png"):
        Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(file)
    mirrored = train("cifar", "mirrored", "eval", "--eval --resume run")
    assert (
        mirrored["loss_flips"] == pytest.approx(results["loss_flips"], rel=1e-5) and mirrored["loss"] != results["loss"]
    )


def test_an_epoch_passes_over_few_images_as_often_as_min_epoch_images_needs(photos):
    assert train("finetune", photos, "run", "--train_images 6 --min_epoch_images 20 --epochs 1")["steps"] == 24 // 8


def test_a_set_below_min_augmented_images_trains_as_without_crops_and_mixing(photos):
    runs = {
        "plain": "--mixup 0 --cutmix 0 --min_crop 1",
        "few": "--min_augmented_images 9",
        "enough": "--min_augmented_images 8",
    }
    for name, flags in runs.items():
        train("finetune", photos, name, f"--train_images 8 --min_epoch_images 16 {flags}")
    assert log_lines("plain") == log_lines("few") != log_lines("enough")
