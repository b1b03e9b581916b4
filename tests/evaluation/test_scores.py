import functools
import http.server
import json
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
import torch_fidelity
import transformers
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from support import main
from torch_fidelity import feature_extractor_inceptionv3 as inception_library
from torch_fidelity.metric_prc import prc_features_to_metric

from data_pipeline import arrow
from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet
from data_pipeline.manifest import Manifest
from data_pipeline.stores.store import Store
from evaluation import distances
from evaluation.distances import Gaussian, frechet_distance, inception_score, kernel_distance, precision_and_recall
from evaluation.extractors import DINOv2, load_extractor
from evaluation.generation import as_pixels, pixel_distance
from evaluation.scores import Scorer
from util.cache import cache_folder
from util.errors import RunError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*too few for")
CPU = torch.device("cpu")
RECORD = {"extractor", "weights", "resizing", "real_samples", "fake_samples", "real_split", "left_out", "warnings"}


class ListStore(Store):
    """Images of any sizes. None stands for a file that cannot be read."""

    def __init__(self, images, channels):
        self.images, self.channels = images, channels

    def name(self, index):
        return f"{index}.png"

    def read(self, index, at_least=None):
        if self.images[index] is None:
            raise UnreadableImage(f"{self.name(index)} is truncated")
        return self.images[index]


def listed(images, channels=3):
    store = ListStore(list(images), channels)
    rows = np.arange(len(store.images))
    return ImageSet(Manifest.of(store, arrow.numerals(0, len(rows))), rows, store, rows)


def normal(samples, dimensions, seed):
    return torch.randn(samples, dimensions, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def pictures(count, seed, height=32, width=32, channels=3):
    """Smooth blobs, which differ from each other after any resizing."""
    coarse = torch.rand(count, channels, 4, 4, generator=torch.Generator().manual_seed(seed))
    return (torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear") * 255).byte()


def as_pil(image):
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def distance(a, b):
    return frechet_distance(Gaussian.fit(a), Gaussian.fit(b))


def textbook_distance(a, b):
    a, b = a.double().numpy(), b.double().numpy()
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    root = scipy.linalg.sqrtm(cov_a @ cov_b).real
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(cov_a + cov_b - 2 * root)


def save_tiny_dinov2(folder, seed):
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=56, initializer_range=0.1
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def no_real_download(monkeypatch, tmp_path):
    monkeypatch.setattr(inception_library, "URL_INCEPTION_V3", (tmp_path / "absent.pth").as_uri())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


@pytest.fixture(scope="module")
def tiny_dinov2(tmp_path_factory):
    return save_tiny_dinov2(tmp_path_factory.mktemp("dinov2"), seed=0)


@pytest.fixture(scope="module")
def random_inception(tmp_path_factory):
    """A weights file, scaled so that the image still matters after a hundred random layers."""
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:  # the constructor insists on loading something
        patch.setattr(torch, "load", lambda *args, **kwargs: None)
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *args, **kwargs: None)
        network = inception_library.FeatureExtractorInceptionV3("random", ["2048"], "unread")
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            module.weight.mul_(6**0.5)  # from PyTorch's default to He's
    path = tmp_path_factory.mktemp("inception") / "weights.pth"
    torch.save(network.state_dict(), path)
    return path


@pytest.fixture
def scorer(tiny_dinov2, tmp_path):
    def build(real, extractor="dinov2", **options):
        options = {"weights": tiny_dinov2, "cache_dir": tmp_path / "cache"} | options
        real = real if isinstance(real, ImageSet) else listed(real)
        return Scorer(extractor, real, real_split="train", device=CPU, **options)

    return build


@pytest.fixture
def seen(monkeypatch):
    """Every image that goes through DINOv2."""
    images, forward = [], DINOv2.forward
    monkeypatch.setattr(DINOv2, "forward", lambda self, batch: (images.extend(batch), forward(self, batch))[1])
    return images


def test_distance_matches_the_closed_form_for_gaussians():
    white = normal(200, 6, 0)
    white = torch.linalg.qr(white - white.mean(0)).Q * 199**0.5  # mean 0 and covariance I, exactly
    rotation = torch.linalg.qr(normal(6, 6, 1)).Q
    spread_a, spread_b, shift = normal(3, 6, 2).abs()
    expected = shift.square().sum() + (spread_a - spread_b).square().sum()
    a, b = white * spread_a @ rotation, white.flip(0) * spread_b @ rotation + shift
    assert distance(a, b) == pytest.approx(expected.item(), rel=1e-12)


@pytest.mark.filterwarnings("ignore:Matrix is")
@pytest.mark.parametrize(("samples", "tolerance"), [((300, 200), 1e-10), ((5, 200), 1e-6), ((5, 7), 1e-6)])
def test_distance_of_float32_features_matches_scipy_in_float64(samples, tolerance, monkeypatch):
    monkeypatch.setattr(distances, "BLOCK", 1000)
    a, b = ((normal(count, 16, seed) @ normal(16, 16, seed + 2) + 1e3).float() for seed, count in enumerate(samples))
    assert distance(a, b) == pytest.approx(textbook_distance(a, b), rel=tolerance)


@pytest.mark.parametrize("samples", [2, 20, 500])
def test_a_set_is_at_distance_zero_from_itself_even_with_singular_covariance(samples):
    features = normal(samples, 10, 0) @ normal(10, 64, 1)
    assert 0 <= distance(features, features.flip(0)) < 1e-9


def test_pixels_span_minus_one_to_one_and_round_to_the_nearest_level():
    values = torch.tensor([-1.5, -1, -0.997, -0.995, -0.2, 0.5, 0.995, 0.997, 1, 1.5])
    assert as_pixels(values).tolist() == [0, 0, 0, 1, 102, 191, 254, 255, 255, 255]


def test_pixel_distance_is_the_frechet_distance_of_block_means_on_a_scale_of_one():
    generator = torch.Generator().manual_seed(0)
    real, fake = (torch.randint(top, (count, 1, 24, 24), generator=generator) for count, top in ((90, 256), (80, 150)))
    thumbnails = (images.view(-1, 8, 3, 8, 3).sum((2, 4)).flatten(1).double() / 9 / 255 for images in (real, fake))
    assert pixel_distance(real.byte(), fake.byte()) == pytest.approx(textbook_distance(*thumbnails), rel=1e-5)


def test_kid_is_the_unbiased_estimate_under_the_cubic_kernel():
    real, fake = normal(12, 5, 0), normal(12, 5, 1) + 1

    def mean_kernel(xs, ys):
        pairs = [(x, y) for i, x in enumerate(xs) for j, y in enumerate(ys) if xs is not ys or i != j]
        return np.mean([(x @ y / 5 + 1) ** 3 for x, y in pairs])

    expected = mean_kernel(real, real) + mean_kernel(fake, fake) - 2 * mean_kernel(real, fake)
    assert kernel_distance(real, fake) == pytest.approx((expected, 0))
    mean, deviation = kernel_distance(real, fake, subset_size=8)
    assert deviation > 0 and mean == pytest.approx(expected, abs=0.4 * deviation)  # four standard errors


def test_inception_score_counts_confident_classes_even_when_samples_come_by_class():
    by_class = 50 * torch.eye(4).repeat_interleave(500, dim=0)
    assert inception_score(by_class)[0] == pytest.approx(4, abs=0.1)
    logits = normal(3, 5, 0)
    p = logits.softmax(1).numpy()
    assert inception_score(logits)[0] == pytest.approx(np.exp(np.mean([scipy.stats.entropy(r, p.mean(0)) for r in p])))


def test_precision_and_recall_in_blocks_match_torch_fidelity(monkeypatch):
    monkeypatch.setattr(distances, "BLOCK", 1000)
    real, fake = normal(150, 4, 0), normal(110, 4, 1) * 0.4 + 0.5
    expected = prc_features_to_metric(fake, real, verbose=False)
    precision, recall = precision_and_recall(real, fake)
    assert (precision, recall) == pytest.approx((expected["precision"], expected["recall"]))
    assert precision > 0.9 > 0.5 > recall  # narrow samples are realistic, and miss much of the data


def test_inception_scores_match_torch_fidelity(scorer, random_inception):
    real, fake = [*pictures(2, 0), *pictures(1, 1, 40, 50)], pictures(3, 2)
    record = scorer(real, "inception", weights=str(random_inception)).score(listed(fake))

    class Samples(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index]

    weights = {"feature_extractor_weights_path": str(random_inception)}
    network = inception_library.FeatureExtractorInceptionV3("peer", ["2048"], **weights)
    a, b = (torch.cat([network(image[None])[0] for image in images]).double() for images in (real, fake))
    span = torch.linalg.qr(torch.cat([a, b]).T).Q  # the same distance, in 6 dimensions where sqrtm is quick
    peer = torch_fidelity.calculate_metrics(
        input1=Samples(fake), isc=True, isc_splits=1, cuda=False, verbose=False, save_cpu_ram=True, **weights
    )
    assert record["fid"] == pytest.approx(textbook_distance(a @ span, b @ span), rel=1e-4)
    assert record["kid"] == pytest.approx(kernel_distance(a, b)[0], rel=1e-3)
    assert record["inception_score"] - 1 == pytest.approx(peer["inception_score_mean"] - 1, rel=1e-3)
    assert set(record) == RECORD | {"fid", "kid", "kid_std", "inception_score", "inception_score_std"}


def test_inception_weights_download_without_writing_to_standard_output(random_inception, monkeypatch, capsys):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=random_inception.parent)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            monkeypatch.setattr(inception_library, "URL_INCEPTION_V3", f"{address}/absent.pth")
            with pytest.raises(UsageError, match=r"404.*--extractor_weights"):
                load_extractor("inception")
            monkeypatch.setattr(inception_library, "URL_INCEPTION_V3", f"{address}/weights.pth")
            extractor = load_extractor("inception")
        finally:
            server.shutdown()
    assert torch.equal(extractor.network.fc.weight, torch.load(random_inception)["fc.weight"])
    assert capsys.readouterr().out == ""


def test_a_weights_file_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"fc.weight": Touch()}, tmp_path / "weights.pth")
    with pytest.raises(UsageError, match="more than tensors"):
        load_extractor("inception", str(tmp_path / "weights.pth"))
    assert not (tmp_path / "ran").exists()


def test_unusable_weights_are_refused_with_the_cause_and_the_flag(tmp_path):
    torch.save({"head.weight": torch.ones(1)}, tmp_path / "other.pth")
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    file = Path(save_tiny_dinov2(tmp_path / "partial", seed=0)) / "model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if key != "layernorm.bias"}, file)
    for extractor, name, cause in [
        ("inception", "absent.pth", "No such file"),
        ("inception", "other.pth", "another network"),
        ("dinov2", "absent", "no such folder"),
        ("dinov2", "vit", "a vit model"),
        ("dinov2", "partial", "missing, among them layernorm.bias"),
    ]:
        with pytest.raises(UsageError, match=f"{cause}.*--extractor_weights"):
            load_extractor(extractor, str(tmp_path / name))


@pytest.mark.parametrize("module", ["torch_fidelity", "transformers"])
def test_a_missing_library_is_answered_with_what_to_install(module, scorer, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=r"`scores` extra .*: pip install"):
        scorer(pictures(2, 0))


def test_dinov2_scores_match_transformers_on_images_of_mixed_sizes(scorer, tiny_dinov2):
    real, fake = [*pictures(9, 0), *pictures(3, 1, 301, 260), *pictures(3, 2, 20, 45)], pictures(12, 3) // 2
    record = scorer(real, batch_size=4).score(listed(fake))

    processor = transformers.BitImageProcessor(
        size={"shortest_edge": 256}, image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225]
    )
    model = transformers.Dinov2Model.from_pretrained(tiny_dinov2).requires_grad_(False)
    a, b = (model(**processor([*map(as_pil, s)], return_tensors="pt")).pooler_output for s in (real, fake))
    assert record["dinov2_distance"] == pytest.approx(textbook_distance(a, b), rel=0.01)
    assert (record["dinov2_precision"], record["dinov2_recall"]) == precision_and_recall(a, b)
    assert (record["real_samples"], record["fake_samples"], record["real_split"]) == (15, 12, "train")
    assert record["warnings"] == record["left_out"] == []


def test_the_fid_command_tells_real_from_generated_in_sets_of_unequal_size_and_spread(tiny_dinov2, capsys):
    real = pictures(14, 0, 256, 256)
    fake = (real[:3, None].int() // 8 * 7 + pictures(12, 1, 256, 256).view(3, 4, 3, 256, 256) // 8).flatten(0, 1).byte()
    for name, images in (("real", real), ("fake", fake)):
        np.save(name, images.permute(0, 2, 3, 1).numpy())
    main("fid", f"--real real.npy --fake fake.npy --extractor dinov2 --extractor_weights {tiny_dinov2} --batch_size 5")
    record = json.loads(capsys.readouterr().out)

    model = transformers.Dinov2Model.from_pretrained(tiny_dinov2).requires_grad_(False)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    a, b = (model((images[..., 16:240, 16:240] / 255 - mean) / deviation).pooler_output for images in (real, fake))
    peer = prc_features_to_metric(b, a, verbose=False)
    assert record["dinov2_distance"] == pytest.approx(textbook_distance(a, b), rel=1e-3)
    assert (record["dinov2_precision"], record["dinov2_recall"]) == pytest.approx((peer["precision"], peer["recall"]))
    assert peer["precision"] > peer["recall"] and (record["real_samples"], record["fake_samples"]) == (14, 12)


@pytest.mark.parametrize("form", ["png", "npy"])
def test_the_fid_command_scores_deep_images_as_their_8_bit_copies_and_says_so(form, tiny_dinov2):
    grey = pictures(4, 0, channels=1).permute(0, 2, 3, 1).numpy()
    np.save("bytes.npy", grey)
    Path("deep").mkdir()
    if form == "npy":
        np.save("deep/floats.npy", grey / 255)
    else:
        for index, image in enumerate(grey[..., 0].astype(np.uint16) * 257):
            Image.fromarray(image).save(f"deep/{index}.png")
    record = main("fid", f"--real deep --fake bytes.npy --extractor dinov2 --extractor_weights {tiny_dinov2}")
    assert record["dinov2_distance"] < 1e-9
    assert [text.split()[0] for text in record["warnings"] if "8 bits" in text] == ["deep"]


def test_the_fid_command_refuses_12_bits_in_16_and_too_many_unreadable_files(tiny_dinov2):
    flags = f"--extractor dinov2 --extractor_weights {tiny_dinov2}"
    for folder in ("good", "dim", "damaged"):
        Path(folder).mkdir()
    for index, grey in enumerate(pictures(5, 0, channels=1)[:, 0].numpy()):
        Image.fromarray(grey).save(f"good/{index}.png")
        Image.fromarray(grey.astype(np.uint16) * 16).save(f"dim/{index}.png")
        Path(f"damaged/{index}.png").write_bytes(Path(f"good/{index}.png").read_bytes() * (index > 1))
    with pytest.raises(UsageError, match="dim uses only"):
        main("fid", f"--real dim --fake good {flags}")
    for sets in ("--real damaged --fake good", "--real good --fake damaged"):
        with pytest.raises(UsageError, match="2 of the 5 images in damaged"):
            main("fid", f"{sets} {flags}")
        assert len(main("fid", f"{sets} {flags} --max_unreadable 0.4")["left_out"]) == 2


def test_a_dinov2_record_is_json_warns_of_few_samples_and_never_says_fid(scorer):
    dinov2 = scorer(pictures(9, 0), size=(16, 16))
    with pytest.warns(UserWarning, match="2 generated images are too few for 8") as caught:
        record = dinov2.score(listed(pictures(2, 1)))
    assert record["warnings"] == [str(warning.message) for warning in caught]
    assert set(record) - RECORD == {f"dinov2_{key}" for key in ("distance", "kid", "kid_std", "precision", "recall")}
    assert record[dinov2.distance_key] > 0
    assert "fid" not in json.dumps(record, allow_nan=False).replace(record["weights"], "").lower()


@pytest.mark.hub
def test_pretrained_dinov2_features_match_transformers():
    try:
        processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
        model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
    except OSError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    images = [*pictures(1, 0), *pictures(1, 1, 300, 411)]
    extractor = load_extractor("dinov2")
    features = extractor(torch.stack([extractor.prepare(image) for image in images]))["features"]
    expected = model(**processor([*map(as_pil, images)], return_tensors="pt")).pooler_output
    assert ((features - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01


def test_real_images_are_centre_cropped_to_the_generators_size(scorer):
    real = [*pictures(5, 0, 48, 96), *pictures(5, 1, 96, 32)]
    fitted = [np.array(ImageOps.fit(as_pil(image), (16, 24), Image.Resampling.BICUBIC)) for image in real]
    fake = listed(torch.from_numpy(image).permute(2, 0, 1) for image in fitted)
    cropped, whole = (scorer(real, size=size).score(fake) for size in ((24, 16), None))
    assert cropped["dinov2_distance"] < 0.01 * whole["dinov2_distance"]
    assert "24×16" in cropped["resizing"]


def test_grey_images_score_as_their_rgb_copies(scorer):
    grey = pictures(4, 0, channels=1)
    assert scorer(listed(grey, channels=1)).score(listed(grey.repeat(1, 3, 1, 1)))["dinov2_distance"] < 1e-9


def test_sets_that_cannot_be_scored_are_refused_by_name(scorer):
    with pytest.raises(UsageError, match="real images have 4 channels"):
        scorer(listed(pictures(2, 0, channels=4), channels=4))
    with pytest.raises(UsageError, match='Did you mean "dinov2"'):
        scorer(pictures(2, 0), "dino")
    for fake, message in [
        (listed(pictures(2, 0, channels=2), channels=2), "generated images have 2 channels"),
        (listed(pictures(1, 0)), "at least 2 generated images"),
        (listed([None, None]), "2 of the 2 cannot be read"),
    ]:
        with pytest.raises(UsageError, match=message):
            scorer(pictures(2, 0)).score(fake)


def test_unreadable_images_are_left_out_and_listed_with_or_without_the_cache(scorer, tmp_path):
    real, fake = pictures(4, 0), pictures(3, 1)
    clean = scorer(real, cache_dir=tmp_path / "other").score(listed(fake))
    for _ in range(2):
        with pytest.warns(UserWarning, match="left out: 2"):
            record = scorer([None, *real]).score(listed([*fake, None]))
        assert record == clean | {"left_out": ["0.png", "3.png"], "warnings": record["warnings"]}


def test_max_real_takes_a_subset_that_depends_on_the_seed_alone(scorer):
    real, fake = pictures(12, 0), listed(pictures(3, 1))
    first, again, other = (scorer(real, max_real=5, seed=seed).score(fake) for seed in (0, 0, 1))
    assert first == again and first["real_samples"] == 5
    assert first["dinov2_distance"] != other["dinov2_distance"]


def test_real_features_are_computed_once_until_pixels_size_or_weights_change(scorer, seen, tmp_path):
    real, fake, weights = pictures(5, 0), listed(pictures(2, 1)), save_tiny_dinov2(tmp_path / "model", seed=0)

    def real_images_extracted(**options):
        seen.clear()
        scorer(real, weights=weights, **options).score(fake)
        return len(seen) - len(fake)

    assert [real_images_extracted(), real_images_extracted()] == [5, 0]
    assert real_images_extracted(size=(16, 16)) == 5
    real[3, 1, 7, 7] += 1
    assert real_images_extracted() == 5
    save_tiny_dinov2(weights, seed=1)
    assert [real_images_extracted(), real_images_extracted()] == [5, 0]


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:220] + bytes(8) + data[228:]])
def test_a_damaged_cache_file_is_recomputed(damage, scorer, tmp_path):
    real, fake = pictures(5, 0), listed(pictures(2, 1))
    expected = scorer(real).score(fake)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert scorer(real).score(fake) == expected
    assert np.load(file)["features"].shape == (5, 8)


def test_an_unwritable_cache_changes_no_score(scorer, tmp_path):
    real, fake = pictures(3, 0), listed(pictures(2, 1))
    (tmp_path / "file").touch()
    assert scorer(real, cache_dir=tmp_path / "file" / "cache").score(fake) == scorer(real).score(fake)


def test_the_cache_is_in_the_users_cache_folder(scorer, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_folder() == tmp_path / ".cache" / "vision-recipes"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    scorer(pictures(2, 0), cache_dir=None).score(listed(pictures(2, 1)))
    assert len(list((tmp_path / "xdg" / "vision-recipes").rglob("*.npz"))) == 1


def test_features_that_are_not_finite_are_an_error_and_are_not_cached(scorer, tmp_path):
    broken = scorer(pictures(2, 0))
    broken.network.network.layernorm.bias[0] = torch.nan
    with pytest.raises(RunError, match="real images are not finite"):
        broken.score(listed(pictures(2, 1)))
    assert not list(tmp_path.rglob("*.npz"))


def test_scores_ignore_the_callers_mixed_precision(scorer):
    dinov2, fake = scorer(pictures(3, 0)), listed(pictures(3, 1))
    expected = dinov2.score(fake)
    with torch.autocast("cpu", torch.bfloat16):
        assert dinov2.score(fake) == expected


def test_the_extractor_runs_with_tf32_off_and_the_callers_setting_returns(scorer, monkeypatch):
    def allowed():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    during, forward = set(), DINOv2.forward
    monkeypatch.setattr(DINOv2, "forward", lambda self, batch: (during.add(allowed()), forward(self, batch))[1])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # a run on the stand-in GPU may have turned it off
    torch.set_float32_matmul_precision("high")
    try:
        scorer(pictures(3, 0)).score(listed(pictures(3, 1)))
        assert during == {(False, False)} and allowed() == (True, True)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("extractor", ["inception", "dinov2"])
def test_scoring_leaves_the_random_streams_untouched(extractor, scorer, random_inception, tiny_dinov2):
    def states():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2:],
            random.getstate(),
        )

    before, weights = states(), {"inception": str(random_inception), "dinov2": tiny_dinov2}[extractor]
    scorer(pictures(3, 0), extractor, weights=weights, max_real=2).score(listed(pictures(2, 1)))
    assert states() == before
