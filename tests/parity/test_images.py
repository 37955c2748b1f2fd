"""Models that take images: our own runs, AI Hub's layout, and somebody's app."""

import base64
import io
import json
import re
from functools import cache

import numpy as np
import pytest
import transformers
from PIL import Image, ImageDraw

from context_bins import QnnRunnerError, compile_bundle
from context_bins.vision.pictures import read_picture
from graph_split import export
from parity import check_dump, check_run
from qnn_runner import Chat, HtpBackend, OrtBackend, open_bundle
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.vision import IMAGE, MODELS, make_vision_model, size_for, some_picture, true_answer
from tests.support.vision_app import HEALTHY_APPS, HOST_FAULTS, PROMPT, VisionApp, in_hubs_layout

pytestmark = pytest.mark.slow

QWEN = "qwen3_vl"
BUNDLES = ["hub", "w8a16"]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """The model, its folder and its bundle."""

    @cache
    def make(model_type=QWEN, precision="float", **options):
        folder = tmp_path_factory.mktemp(model_type)
        if precision == "hub":
            model, checkpoint, ours = make(model_type)
            return model, checkpoint, in_hubs_layout(model, ours, folder / "bundle")
        model = make_vision_model(model_type, folder / "model")
        sizes = {"shards": 2, "chunk": 16, "context": 96, "image_size": size_for(model_type)}
        return (
            model,
            folder / "model",
            export(folder / "model", folder / "bundle", precision=precision, **sizes, **options),
        )

    return make


@pytest.fixture
def picture(tmp_path):
    some_picture().save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


def on_ort(bundle, picture, model=None, **options):
    with OrtBackend(1) as backend:
        return check_run(
            open_bundle(bundle, model=model, verify=False), backend, "What?", 4, images=[picture], **options
        )


def of_an_app(seeing, layout, picture, habits, without="$^", shows_the_file=True):
    _, checkpoint, bundle = seeing(QWEN, layout)
    app = VisionApp(bundle, **habits)
    app.answer(Image.open(picture).convert("RGB"))
    dump = app.write(picture.parent / "dump", without)
    return check_dump(open_bundle(bundle, model=checkpoint), dump, images=[picture] * shows_the_file)


@pytest.mark.parametrize(("model_type", "layout"), [*((each, "float") for each in MODELS), (QWEN, "hub")])
def test_it_gives_transformers_tokens_and_matches(seeing, model_type, layout, picture):
    model, checkpoint, bundle = seeing(model_type, layout)
    report = on_ort(bundle, picture, checkpoint)
    assert report.verdict == "match", (report.findings, report.coverage.gaps)
    assert report.coverage.sensitivity < 1e-3
    assert "encoder" not in report.coverage.scope
    assert report.generated.ids == true_answer(model, some_picture(), report.prompt_ids, len(report.generated.ids))


@pytest.mark.parametrize(("model_type", "precision"), [*((each, "float") for each in MODELS), (QWEN, "w8a16")])
def test_it_compiles_and_matches_on_htp(htp, seeing, model_type, precision, picture, tmp_path):
    bundle = open_bundle(compile_bundle(open_bundle(seeing(model_type, precision)[2]), tmp_path / "bins"))
    assert bundle.encoder.binary
    with HtpBackend() as backend:
        report = check_run(bundle, backend, "What?", 3, images=[picture])
    assert report.verdict == "match", (report.findings, report.coverage.gaps)


def test_a_recipe_is_followed(seeing, picture):
    report = on_ort(seeing(QWEN, "w4a16", recipe="auto")[2], picture, max_kl=1)
    assert report.verdict == "match", (report.findings, report.coverage.gaps)


def test_text_alone_leaves_the_encoder_out_of_the_scope(seeing):
    with OrtBackend(1) as backend:
        report = check_run(open_bundle(seeing()[2]), backend, "What?", 2)
    assert (report.verdict, "not the image encoder" in report.coverage.scope) == ("match", True)


@pytest.mark.parametrize("dump", ["dump", "run.qnndump"])
def test_two_images_and_a_second_turn_are_recorded_and_match(seeing, cli, picture, dump, tmp_path):
    some_picture(1).save(other := tmp_path / "other.jpg")
    bundle, images = seeing()[2], ("--image", picture, "--image", other)
    said = cli("run", bundle, *images, "-p", "Hi", "--then", "So?", "-n", 2, "--record", dump, "--json").json
    assert said["prompt_ids"].count(IMAGE) == 48
    assert cli("parity", bundle, "--dump", dump, *images, "--json").json["verdict"] == "match"
    swapped = cli("parity", bundle, "--dump", dump, "--image", other, "--image", picture, "--json").json
    assert swapped["findings"][0]["message"] == "The encoder was not fed this picture."


def test_one_shard_runs_alone(seeing, picture):
    assert on_ort(seeing()[2], picture, shard=2).verdict == "match"


@pytest.mark.parametrize("layout", BUNDLES)
@pytest.mark.parametrize("app", HEALTHY_APPS)
def test_a_healthy_app_matches(seeing, app, layout, picture):
    report = of_an_app(seeing, layout, picture, HEALTHY_APPS[app])
    assert report.verdict == "match", (report.findings, report.coverage.gaps)
    assert {note.cause for note in report.notes} <= {None, "template-missing"}


@pytest.mark.parametrize("layout", BUNDLES)
@pytest.mark.parametrize("fault", HOST_FAULTS)
def test_an_apps_fault_is_named(seeing, fault, layout, picture):
    habits, causes, step, tensor = HOST_FAULTS[fault]
    findings = of_an_app(seeing, layout, picture, habits).findings
    assert sorted((each.cause, each.origin, each.confirmed) for each in findings) == [
        (each, "host", True) for each in causes
    ], findings
    assert (findings[0].step, findings[0].tensor) == (step, tensor)


def test_swapped_colours_do_no_harm_to_a_grey_picture(seeing, picture):
    some_picture().convert("L").save(picture)
    assert of_an_app(seeing, "hub", picture, HOST_FAULTS["BGR"][0]).verdict == "match"


def test_a_picture_of_two_colours_has_its_fault_named_too(seeing, picture):
    flag = Image.new("RGB", (120, 80), "blue")
    ImageDraw.Draw(flag).ellipse((10, 5, 60, 50), "red")
    flag.save(picture)
    [finding] = of_an_app(seeing, "hub", picture, HOST_FAULTS["BGR"][0]).findings
    assert (finding.cause, finding.confirmed) == ("pixels-bgr", True)


def test_without_the_file_the_pixels_are_out_of_the_scope(seeing, picture):
    report = of_an_app(seeing, "hub", picture, HOST_FAULTS["BGR"][0], shows_the_file=False)
    assert (report.verdict, "not the pixels" in report.coverage.scope) == ("match", True)


def test_without_its_pixels_the_encoder_is_not_vouched_for(seeing, picture):
    assert of_an_app(seeing, "hub", picture, {}, without="encoder/in").verdict == "inconclusive"


@pytest.mark.parametrize("layout", ["hub", "float"])
def test_an_app_that_dumps_no_encoder_is_not_accused(seeing, layout, picture):
    with pytest.raises(QnnRunnerError, match="Dump the encoder's outputs too"):
        of_an_app(seeing, layout, picture, {}, without="encoder", shows_the_file=False)


def test_the_page_shows_the_picture_as_the_encoder_got_it(seeing, cli, picture, tmp_path):
    app = VisionApp(seeing()[2], **HOST_FAULTS["BGR"][0])
    app.answer(some_picture())
    report = cli(
        "parity", app.bundle, "--dump", app.write(tmp_path / "dump"), "--image", picture, "-o", "out", "--json"
    ).json
    shown = re.findall(r"base64,([^\"]+)", (tmp_path / "out" / "report.html").read_text())
    fed, right = (np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))) for each in shown)
    assert np.abs(fed[..., ::-1].astype(int) - right).max() <= 1 < np.abs(fed.astype(int) - right).max()
    assert report["findings"][0]["values"]["cost_kl"] > 1e-3
    assert report["reference"]["ids"] == true_answer(seeing()[0], some_picture(), PROMPT, 3)


@pytest.mark.parametrize(
    ("weight", "module"),
    [
        ("blocks.1.mlp.linear_fc1", "model.visual.blocks.1"),
        ("blocks.2.attn.proj", "model.visual.blocks.2"),
        ("merger.linear_fc2", None),
    ],
)
def test_a_damaged_encoder_is_placed_in_its_block(seeing, weight, module, picture, tmp_path):
    damaged = edited_copy(seeing()[2], tmp_path / "wrong", change_weight(f"model.visual.{weight}.weight", noise(0.05)))
    [finding] = on_ort(damaged, picture).findings
    assert (finding.origin, finding.graph, finding.module) == ("graph", "image", module)


def test_a_damaged_shard_is_placed_beside_an_image(seeing, picture, tmp_path):
    name = "model.language_model.layers.1.mlp.down_proj.weight"
    [finding] = on_ort(edited_copy(seeing()[2], tmp_path / "wrong", change_weight(name, noise(0.5))), picture).findings
    assert (finding.cause, finding.values["weight"]) == ("weights-differ", name)


@pytest.mark.parametrize("mode", ["RGBA", "L", "P", "CMYK", "turned"])
def test_pictures_are_read_as_phones_save_them(mode, tmp_path):
    upright, exif, path = some_picture(), Image.Exif(), tmp_path / "saved.tiff"
    if mode == "turned":
        exif[0x0112] = 6
        upright.rotate(90, expand=True).save(path := tmp_path / "saved.jpg", exif=exif, quality=98, subsampling=0)
    else:
        upright.convert(mode).save(path)
        upright = upright.convert(mode).convert("RGB")
    assert np.abs(np.asarray(read_picture(path), int) - np.asarray(upright)).mean() < 2


def test_bad_input_is_refused(seeing, exported, cli, picture, tmp_path):
    _, checkpoint, bundle = seeing()
    (tmp_path / "cut.png").write_bytes(picture.read_bytes()[:900])
    assert cli("run", bundle, "--image", "cut.png", "-p", "Hi").refused("cut.png", "PNG or JPEG")
    assert cli("run", exported(), "--image", picture, "--ids", "1").refused("no image encoder")
    assert cli("run", bundle, "--image", picture, "--ids", f"1,{IMAGE},{IMAGE}").refused("2 image tokens")
    assert cli("run", bundle, "--image", picture, "-p", "Hi", "--image-size", "64").refused("--image-size")
    assert cli("export", checkpoint, "-o", "a", "--image-size", "50x32").refused("multiples of 8")
    assert cli("export", checkpoint, "-o", "a", "--context", "64").refused("--no-images")
    assert cli("export", checkpoint, "-o", "a", "--context", "64", "--no-images").status == 0
    assert json.loads((tmp_path / "a" / "bundle.json").read_text())["graphs"][0]["shard"] == 1
    assert "The image encoder" in cli("inspect", bundle).out


@pytest.mark.models
def test_smolvlm_sees_a_circle(tmp_path):
    name, circle = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(circle).ellipse((170, 90, 470, 390), "red")
    circle.save(file := tmp_path / "circle.png")
    bundle, question = open_bundle(export(name, tmp_path / "bundle", context=256)), "What shape and colour is this?"
    with OrtBackend() as backend:
        reply = Chat(bundle, backend, images=[file]).send(question, 12)
        assert check_run(bundle, backend, question, 4, images=[file]).verdict == "match"
    assert "circle" in reply.text.lower()
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    assert reply.prompt_ids == processor(text=text, images=[circle])["input_ids"][0]


@pytest.mark.models
@pytest.mark.parametrize("recipe", ["auto", "gptq"])
def test_smolvlm_at_4_bits_has_no_fault(tmp_path, recipe):
    """It cannot be rotated, so its norms are smoothed, and GPTQ moves its last matrix far."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    bundle = open_bundle(export(name, tmp_path / "bundle", context=256, precision="w4a16", recipe=recipe))
    with OrtBackend() as backend:
        assert check_run(bundle, backend, max_kl=0.5).verdict == "match"
