import json
import random
import time
from pathlib import Path

import pytest
from support import MULTILABEL, REGRESSION, ROOT, TEACHER, TINY, main

from docs.list_options import COMMANDS
from main_biggan import BigGANOptions
from main_finetune import FinetuneOptions
from main_linprobe import ProbeOptions
from main_pretrain import PretrainOptions
from util.config import parse_options, read_flags, to_yaml
from util.errors import UsageError
from util.options import plain_values, specs
from vision_recipes.__main__ import USAGE

CLEAN = "blr: 0.001\nepochs: 7\nnorm_pix_loss: true\ninput_size: [32, 64]\ndata_path: café\n"


def parsed(flags, kind=PretrainOptions):
    return parse_options(kind, flags.split(), "mae")


def from_file(content, kind=PretrainOptions):
    Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return parsed("--config c.yaml", kind)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", '"0.001"').replace("7", "'7'").replace("true", "Yes"),
        CLEAN.replace("norm_pix_loss", "norm-pix-loss").replace("[32, 64]", "32x64"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(": ", ":\xa0"),
        CLEAN.encode("cp1252"),
        json.dumps(
            {"blr": 1e-3, "epochs": 7, "norm_pix_loss": True, "input_size": [32, 64], "data_path": "café"}, indent="\t"
        ),
    ],
)
def test_a_config_means_the_same_however_it_is_typed(content):
    assert from_file(content) == PretrainOptions(
        blr=0.001, epochs=7, norm_pix_loss=True, input_size=(32, 64), data_path="café"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch: 3", r'c.yaml: unknown key "epoch". Did you mean "epochs"'),
        ("epochs: 3\nepochs: 4", r'c.yaml, line 2: the key "epochs" is repeated'),
        ("mask_ratio: .5\nmask-ratio: .6", r'c.yaml: the key "mask-ratio" is repeated'),
        ("mask_ratio: 75", r"c.yaml: mask_ratio must be below 1"),
        ("epochs: 2.5", "epochs is a whole number"),
        ("blr: 0,001", "decimal point"),
        ("blr: nan", "finite"),
        ("xla: maybe", "true or false"),
        ("precision: bf17", 'Did you mean "bf16"'),
        ("base: c.yaml", "c.yaml: base makes a cycle"),
        ("model:\n  name: x", "nested"),
        ("- a", "key: value"),
        ("", "is empty"),
        ("epochs: [", "not valid YAML"),
        ("seed: !!python/object/apply:os.mkdir [ran]", "plain values"),
        ("a: " + "[" * 100_000, "nests deeper"),
        ("a: &a [x, x]\nb: &b [*a, *a]", "alias"),
        ("#" * 2**21, "larger than"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_is_refused_quickly_with_its_file_and_key(content, message):
    started = time.process_time()
    with pytest.raises(UsageError, match=message):
        from_file(content)
    assert time.process_time() - started < 2


def test_flags_beat_the_config_wherever_it_stands_and_it_beats_its_base():
    Path("base.yaml").write_text("epochs: 1\nseed: 1\nblr: 1\n")
    Path("c.yaml").write_text("base: base.yaml\nseed: 2\nblr: 2\n")
    for flags in ("--blr 3 --config c.yaml", "--config c.yaml --blr=3"):
        options = parsed(flags)
        assert (options.epochs, options.seed, options.blr) == (1, 2, 3)


def test_a_flag_is_never_silently_overruled_by_its_rival_in_a_config():
    Path("c.yaml").write_text("lr: 1\nbatch_size: 8\n")
    options = parsed("--config c.yaml --blr 0.5 --effective_batch_size 32")
    assert (options.lr, options.blr, options.batch_size, options.effective_batch_size) == (None, 0.5, None, 32)


def test_a_misspelt_flag_gets_a_suggestion():
    with pytest.raises(UsageError, match='Did you mean "--mask_ratio"'):
        parsed("--mask_ration 0.5")


def test_attention_sizes_stay_text():
    assert from_file("G_attn: 32_64", BigGANOptions).G_attn == "32_64"


def test_the_quickstart_applies_only_without_config_or_data():
    assert parsed("--seed 1").default_model == "mae_vit_micro_patch4"
    assert parsed("--data_path x") == PretrainOptions(data_path="x")


@pytest.mark.parametrize("name", ["configs/mae/cifar10.yaml", "mae/cifar10", "cifar10", "configs\\mae\\cifar10.yaml"])
def test_a_shipped_config_can_be_named_from_any_folder(name):
    assert parsed(f"--config {name}").model == "mae_vit_tiny_patch4"


@pytest.mark.parametrize(
    ("kind", "defaults"),
    [
        (
            PretrainOptions,
            "batch_size 64 epochs 400 ckpt_interval 20 min_crop .2 weight_decay .05 blr 1e-3 min_lr 0 warmup_epochs 40",
        ),
        (
            FinetuneOptions,
            "batch_size 64 epochs 50 drop_path .1 layer_decay .75 min_lr 1e-6 warmup_epochs 5 smoothing .1 reprob .25",
        ),
        (ProbeOptions, "batch_size 512 epochs 90 weight_decay 0 blr .1 min_lr 0 warmup_epochs 10"),
        (BigGANOptions, "G_ch 64 dim_z 128 G_lr 5e-5 D_lr 2e-4 num_D_steps 2 ema_decay .9999 SN_eps 1e-8 BN_eps 1e-5"),
    ],
)
def test_defaults_are_the_original_programs(kind, defaults):
    words = defaults.split()
    assert [getattr(kind(), name) for name in words[::2]] == [float(value) for value in words[1::2]]


@pytest.mark.parametrize("seed", range(10))
def test_saved_options_read_back_unchanged(seed):
    choose = random.Random(seed).choice
    texts = ["007", "1e3", "yes", "a: b", "#x", "é ü", "C:\\data"]
    options = FinetuneOptions(
        data_path=choose(texts),
        aa=choose([None, "v0"]),
        lr=choose([None, 1e-7, 0.1 + 0.2]),
        global_pool=choose([None, True, False]),
        input_size=choose([(), (32,), (64, 256)]),
        cutmix_minmax=choose([(), (0.2, 0.8)]),
        seed=choose([0, 2**62 + 1]),
    )
    assert from_file(to_yaml(plain_values(options)), FinetuneOptions) == options


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_explains_itself_on_one_screen_with_an_example_that_it_takes(name, capsys):
    texts, options_class = [], COMMANDS[name]
    for flag in ("--help", "--help_all"):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(name.replace("-", "_"), [flag])
        texts.append(capsys.readouterr().out)
    short, lines = texts[0], texts[0].splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100 and f"vision-recipes {name} " in short
    assert all(f"--{option} " in short for option in options_class.main_options.split())
    assert all(f"--{option} " in texts[1] for option in specs(options_class))
    assert f"\n  {name} " in USAGE and ("quickstart" in short) == (name in TINY)
    assert read_flags(options_class, options_class.example.split()[1:], "mae" if name in TINY else None)


SHRUNK = {
    "mae": "--embed_dim 16 --depth 1 --num_heads 2 --decoder_embed_dim 8 --decoder_depth 1 "
    "--decoder_num_heads 2 --patch_size 4 --input_size 16",
    "finetune": "--embed_dim 16 --depth 1 --num_heads 2 --patch_size 4 --input_size 16",
    "cifar": "",
    "adapt": f"--init {TEACHER} --input_size 16",
    "distill": f"--teacher {TEACHER}",
    "biggan": "--G_ch 4 --D_ch 4 --resolution 32 --extractor none --num_D_accumulations 2 --num_G_accumulations 2",
}


@pytest.mark.parametrize(
    "config", sorted(ROOT.glob("configs/*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_every_shipped_config_takes_a_step(config, photos, scenes, table):
    family = config.parent.name
    data = scenes if family == "segment" else photos
    flags = f"--config {config} --dataset auto --data_path {data} --batch_size 4 --max_steps 1 --train_images 12"
    if "smallnet" not in config.read_text() or family == "distill":  # which has no ViT's sizes, and is small already
        flags += f" {SHRUNK.get(family, SHRUNK['finetune'])}"
    staged = dict.fromkeys(("sample_fast", "sample_fastest", "sample_best"), " --input_size 28")
    staged["imagenet_base_fast"] = " --input_size 224 --patch_size 16"
    flags += " " + {"multilabel": MULTILABEL, "regression": REGRESSION}.get(config.stem, "").format(table=table)
    assert main({"mae": "pretrain"}.get(family, family), flags + staged.get(config.stem, ""))["steps"] == 1
    assert config.read_text().startswith("# ")
