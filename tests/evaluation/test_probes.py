"""The attentive probe, the k-NN probe, and the probe of several layers."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from support import REGRESSION, assert_same_run, checkpoint, in_processes, main, train
from torch.utils._python_dispatch import TorchDispatchMode

import main_linprobe
import models
from models import probe
from models.dinov2 import Dinov2Config
from models.layers import layer_features
from models.probe import AttentiveHead, NeighbourHead, set_probe, token_shape
from util.errors import UsageError

FLAGS = {"attentive": "--probe attentive --optimizer adamw --lr 0.03", "knn": "--probe knn --knn_neighbours 5"}
FLAGS["layers"] = "--probe layers --optimizer adamw --lr 0.03 --cache_features"


def peer(neighbours, temperature):
    return KNeighborsClassifier(neighbours, metric="cosine", weights=lambda far: np.exp((1 - far) / temperature))


def predictions(file):
    with Path(file).open() as rows:
        return [(row["label"], pytest.approx(float(row["probability"]), abs=1e-4)) for row in csv.DictReader(rows)]


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(("neighbours", "temperature"), [(1, 0.07), (20, 0.07), (70, 1.0)])
def test_neighbours_vote_as_in_scikit_learn_and_no_matrix_grows_with_the_set(neighbours, temperature, monkeypatch):
    monkeypatch.setattr(probe, "COMPARED_AT_ONCE", 256)
    torch.manual_seed(neighbours)
    known, labels, asked = torch.randn(1030, 6), torch.randint(7, (1030,)), torch.randn(40, 6)
    expected = peer(neighbours, temperature).fit(known.double(), labels).predict_proba(asked.double())
    head = NeighbourHead(7, 6, 1030, neighbours, temperature)
    head.remember(known, labels)
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(head(asked).softmax(dim=1), expected, atol=1e-4)
    with Largest() as largest:
        head(asked)
    assert 0 < largest.values <= 40 * max(256, 5 * neighbours)


def test_the_attentive_head_is_multi_head_attention_with_one_query():
    torch.manual_seed(0)
    head, theirs = AttentiveHead(3, 16).eval(), torch.nn.MultiheadAttention(16, 8, bias=False, batch_first=True)
    query, tokens = torch.randn(1, 1, 16), torch.randn(5, 9, 16)
    with torch.no_grad():
        to_query, to_keys, to_values = theirs.in_proj_weight.chunk(3)
        theirs.out_proj.weight.copy_(torch.eye(16))
        head.query.weight.copy_(((to_query @ query.flatten())[:, None] * to_keys).view(8, 2, 16).sum(1) / 2**0.5)
        head.value.copy_(to_values)
    torch.testing.assert_close(head.pool(tokens), theirs(query.expand(5, 1, 16), tokens, tokens)[0][:, 0])


def test_a_knn_run_is_scikit_learn_on_the_embedded_images_on_one_rank_or_two(photos):
    train("pretrain", photos, "mae", "--max_steps 1")
    flags = f"{FLAGS['knn']} --finetune mae --knn_temperature 1 --batch_size 5"
    alone = train("linprobe", photos, "alone", flags)
    found = {}
    for split in ("train", "val"):
        main("embed", f"--checkpoint alone --input {photos}/{split} --output {split}.npz")
        found[split] = np.load(f"{split}.npz")
    labels = [path.split("/")[-2] for path in found["train"]["paths"]]
    expected = peer(5, 1).fit(found["train"]["features"], labels)
    guesses, shares = expected.predict(found["val"]["features"]), expected.predict_proba(found["val"]["features"])
    assert predictions("alone/predictions.csv") == list(zip(guesses, shares.max(axis=1), strict=True))

    shared = in_processes(train, "linprobe", photos, "shared", flags, ranks=2)[0].value
    assert (shared["n"], shared["acc1"], shared["loss"]) == (13, alone["acc1"], pytest.approx(alone["loss"], abs=1e-5))
    torch.testing.assert_close(checkpoint("shared")["model"], checkpoint("alone")["model"])


@pytest.mark.parametrize("kind", FLAGS)
def test_a_probe_leaves_the_encoder_alone_and_resumes_scores_predicts_and_exports(kind, photos):
    train("pretrain", photos, "mae", "--max_steps 1")
    flags = f"{FLAGS[kind]} --finetune mae"
    results = train("linprobe", photos, "run", flags)
    assert results["acc1"] == 100
    probed, pretrained = checkpoint("run")["model"], checkpoint("mae")["model"]
    assert all(torch.equal(value, pretrained[key]) for key, value in probed.items() if not key.startswith("head."))

    train("linprobe", photos, "resumed", f"{flags} --max_steps 4")
    assert main("linprobe", "--resume auto --output_dir resumed")["loss"] == results["loss"]
    if kind == "attentive":
        assert_same_run("resumed", "run")
    for recipe, flag in (("linprobe", "resume"), ("finetune", "finetune")):
        scored = main(recipe, f"--eval --{flag} run --data_path {photos} --precision fp32 --batch_size 16")
        assert scored["loss"] == pytest.approx(results["loss"], abs=1e-5)

    main("export", "--checkpoint run --format safetensors --output exported")
    rows = main("predict", f"--checkpoint exported --input {photos}/val --output labels.csv")
    assert [row[1:] for row in rows] == predictions("run/predictions.csv")
    with pytest.raises(models.ModelError, match=f"no head like the {kind} probe's.*safetensors, onnx"):
        main("export", "--checkpoint run --format timm --output refused")
    with pytest.raises(UsageError, match=f"--probe linear contradicts .* whose head is {kind}"):
        train("linprobe", photos, "run", "--probe linear --resume run")
    train("finetune", photos, "tuned", "--finetune run --max_steps 1")
    assert isinstance(models.load("tuned").head, torch.nn.Linear)


@pytest.mark.parametrize("kind", FLAGS)
def test_a_probe_of_fastnet_runs_in_onnxruntime(kind, photos):
    onnxruntime = pytest.importorskip("onnxruntime")
    flags = f"{FLAGS[kind]} --model fastnet --model_fields widths=8 --config quickstart --max_steps 2 --precision fp32"
    main("linprobe", f"{flags} --data_path {photos} --output_dir run")
    session = onnxruntime.InferenceSession(main("export", "--checkpoint run --format onnx --output out") / "model.onnx")
    images = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    found = session.run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(found, models.load("run")(images).detach(), atol=1e-3)


def test_cached_tokens_train_the_head_that_recomputed_ones_do(photos, monkeypatch, capsys):
    flags = f"{FLAGS['attentive']} --cache_features"
    cached = train("linprobe", photos, "cached", flags)
    monkeypatch.setattr(main_linprobe, "MAX_CACHED_TOKEN_BYTES", 1000)
    assert train("linprobe", photos, "computed", flags)["loss"] == pytest.approx(cached["loss"], rel=1e-3)
    assert capsys.readouterr().err.count("each epoch computes them again") == 1


SWIN = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 2}


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("test_resnet", {}, (4, 96)),
        ("test_vit", {}, (17, 64)),
        ("swin_tiny_patch4_window7_224", SWIN, (64, 16)),  # its channels come last
        ("mobilenetv3_small_050", {}, (4, 288)),  # its head takes 1,024 features
    ],
)
def test_the_attentive_probe_takes_timms_maps_and_sequences(name, arguments, shape):
    config = models.NamedNetConfig(model=name, model_args=arguments, input_size=64, nb_classes=3, probe_head=True)
    model = models.build(config)
    assert token_shape(model) == shape
    set_probe(model, "attentive", width=shape[1])
    assert model(torch.zeros(2, 3, 64, 64)).shape == (2, 3)


def test_the_attentive_probe_takes_dinov2s_patches_without_its_registers():
    sizes = {"patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2, "input_size": 12, "position_side": 2}
    settings = {"kind": "attentive", "width": 8}
    model = models.build(Dinov2Config(**sizes, registers=2, joint_pool=True, nb_classes=3, probe_settings=settings))
    assert token_shape(model) == (9, 8) and model(torch.zeros(2, 3, 12, 12)).shape == (2, 3)


def test_a_backbone_without_tokens_is_told_what_to_add():
    with pytest.raises(models.ModelError, match=r"Backbone gives no tokens .* tokens\(imgs\)"):
        token_shape(models.Backbone(models.HeadConfig(nb_classes=2), 4))


@pytest.mark.parametrize(("flags", "message"), [(REGRESSION, "votes among classes"), ("--lr_find", "no training")])
def test_knn_refuses_what_it_cannot_do(flags, message, photos, table):
    with pytest.raises(UsageError, match=message):
        train("linprobe", photos, "run", f"--probe knn {flags.format(table=table)}")


def test_features_of_several_layers_are_transformers_hidden_states_and_timms_stages():
    transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=12, num_attention_heads=2, image_size=28)
    peer, images = transformers.Dinov2Model(config).eval(), torch.randn(2, 3, 28, 28)
    peer.save_pretrained("tiny")
    states = [torch.layer_norm(each, [8]) for each in peer(images, output_hidden_states=True).hidden_states[3::3]]
    expected = torch.cat([part for state in states for part in (state[:, 0], state[:, 1:].mean(dim=1))], dim=1)
    torch.testing.assert_close(layer_features(models.load("tiny", input_size=28), images), expected, atol=1e-4, rtol=0)

    ours = models.build(models.NamedNetConfig(model="resnet10t", input_size=28)).eval()
    peer = timm.create_model("resnet10t", features_only=True).eval()
    peer.load_state_dict(ours.state_dict())
    expected = torch.cat([each.mean(dim=(2, 3)) for each in peer(images)[1:]], dim=1)
    torch.testing.assert_close(layer_features(ours, images), expected)


@pytest.mark.parametrize("flip", [True, False])
def test_a_probe_sees_mirrored_images_unless_it_is_told_not_to(flip, monkeypatch):
    images = np.zeros((16, 16, 16, 3), np.uint8)
    images[:, :, :8], images[:, 0, 0, 0] = 200, np.arange(16)
    np.savez("data.npz", x=images, y=np.arange(16) % 2)
    batches = []
    monkeypatch.setattr(main_linprobe, "fit", lambda run, probe, loader, *rest: batches.extend(loader))
    train("linprobe", "data.npz", "run", f"--min_crop 1 --{'flip' if flip else 'no_flip'}")
    assert bool((torch.cat([pixels for pixels, _ in batches])[:, 0, 8, -1] == 200).any()) == flip
