"""A file is flagged if any reading is adversarial, and honest files keep their false-alarm rate."""

import io
import os
from dataclasses import replace

import material
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from material import saved, sideways
from PIL import Image

import scoreguard
from scoreguard.images.decode import encode, to_pillow
from scoreguard.images.sources import open_images

IMAGES, LABELS = (part[600:] for part in material.digits())


def veiled(picture, alpha):
    return saved(Image.merge("LA", (picture, alpha)))


def hidden_in_large(cover, picture):
    large = np.array(cover.resize((128, 128), Image.Resampling.BICUBIC))
    large[3::8, 3::8] = large[3::8, 4::8] = large[4::8, 3::8] = large[4::8, 4::8] = picture
    return saved(Image.fromarray(large))


def animated(*frames):
    return saved(frames[0], save_all=True, append_images=frames[1:])


ATTACKED = {
    "orientation": lambda clean, bad: saved(bad, exif=sideways()),
    "transparency": lambda clean, bad: veiled(bad, Image.new("L", bad.size, 100)),
    "frame": lambda clean, bad: animated(clean, bad),
    "resizing": hidden_in_large,
}
CORNERS = Image.fromarray(255 * (np.hypot(*np.mgrid[-7.5:8, -7.5:8]) < 10).astype("uint8"))
HONEST = {
    "orientation": lambda clean: saved(clean.rotate(90), exif=sideways()),
    "transparency": lambda clean: veiled(clean, CORNERS),
    "frame": lambda clean: animated(*(clean.point(lambda v, k=k: v * k) for k in (1, 0.9, 0.8))),
    "resizing": lambda clean: saved(clean.resize((100, 100), Image.Resampling.BICUBIC)),
}


@pytest.fixture(scope="module")
def pairs():
    result = scoreguard.attacks.DDN(steps=12)(material.network(), IMAGES[:80], LABELS[:80])
    both = IMAGES[:80][result.success], result.images[result.success]
    return [(to_pillow(clean), to_pillow(bad)) for clean, bad in zip(*both, strict=True)]


@pytest.mark.parametrize("kind", ATTACKED)
def test_an_attack_on_another_reading_is_flagged(guard, pairs, kind):
    verdicts = guard.check([ATTACKED[kind](*pair) for pair in pairs])
    word = {"orientation": "sideways", "resizing": "aliased", "frame": "frame"}.get(kind)
    words = set(verdicts.reason) - {None, "scores", "texture"}
    # A veiled attack is mostly suspect in its first reading already.
    assert words == {word} if word else words <= {"raw-colour"}
    assert not any(verdicts.error)
    assert verdicts.flagged.mean() > 0.8
    np.testing.assert_array_equal(verdicts.flagged, verdicts.p_value <= 0.05)


@pytest.mark.parametrize("kind", HONEST)
def test_other_readings_add_few_false_alarms(guard, kind):
    files = [HONEST[kind](to_pillow(image)) for image in IMAGES[:400]]
    shown = open_images(files).read(range(400), guard.runner.frame).pixels
    first, every = guard.check(shown), guard.check(files)
    assert every.flagged[first.flagged].all()
    assert every.flagged.mean() <= first.flagged.mean() + 0.04
    np.testing.assert_array_equal(every.label, first.label)


def test_a_harmless_frame_with_the_attacks_label_hides_nothing(guard, pairs):
    labels, clean = guard.check([bad for _, bad in pairs]).label, guard.check(IMAGES)
    covers = [
        IMAGES[np.where(clean.label == label, clean.score, np.inf).argmin()] for label in labels
    ]
    files = [animated(to_pillow(cover), bad) for cover, (_, bad) in zip(covers, pairs, strict=True)]
    assert guard.check(files).flagged.mean() > 0.8


def test_a_verdict_does_not_depend_on_where_batches_end(guard, files, run, pairs):
    contents = [make(*pair) for pair in pairs[:6] for make in ATTACKED.values()]
    small = scoreguard.load(run / "detector.safetensors", files.model)
    small.runner.batch_size = 3
    np.testing.assert_allclose(small.check(contents).score, guard.check(contents).score, atol=1e-3)


def test_a_detector_from_before_readings_still_judges_them(guard, pairs):
    older = replace(guard, detector=replace(guard.detector, flawed={}))
    assert older.check([ATTACKED["frame"](*pair) for pair in pairs]).flagged.mean() > 0.8


def test_one_reading_takes_the_usual_passes_and_a_like_one_a_single_pass(run):
    network, sizes = material.network(), []
    guard = scoreguard.load(
        run / "detector.safetensors", lambda x: sizes.append(len(x)) or network(x)
    )
    picture = to_pillow(IMAGES[0])
    sizes.clear()
    guard.check(IMAGES[:1])
    usual = sum(sizes)
    assert usual in (2, guard.detector.passes)
    for content, extra in [
        (saved(picture), 0),
        (animated(picture, picture.point(lambda v: v * 0.99)), 1),
    ]:
        sizes.clear()
        guard.check(content)
        assert sum(sizes) == usual + extra


def test_a_damaged_later_frame_is_an_error(guard):
    content = animated(*map(to_pillow, IMAGES[:2]))
    verdicts = guard.check([content[:-60], content])
    assert (bool(verdicts.error[0]), verdicts.flagged[0], verdicts.error[1]) == (True, True, None)


def test_a_fit_on_large_files_reports_false_alarms_over_all_readings():
    files = [HONEST["resizing"](to_pillow(image)) for image in IMAGES[:200]]
    model = scoreguard.Classifier(material.network(), size=16)
    guard = scoreguard.fit(model, files, attacks="fgsm", views="median", audit=False)
    assert guard.metrics["methods"]["views"]["false_alarms_after"]["readings"]["count"] == 40


@pytest.fixture
def uploads(tmp_path):
    """A folder, and how many verdicts each of its files must get."""
    pictures = [
        "no-extension",
        "wrong.txt",
        "wrong.npy",
        ".dot.png",
        ".cache/a.png",
        "test/a.png",
        "z.png",
    ]
    material.write_pngs(tmp_path, IMAGES[:7], pictures)
    (tmp_path / "portable").write_bytes(saved(to_pillow(IMAGES[0]), "PPM"))
    np.savez(tmp_path / "two.npz", images=IMAGES[:2])
    pq.write_table(pa.table({"image": [encode(IMAGES[0])] * 3}), tmp_path / "three.parquet")
    broken = {"cut": encode(IMAGES[0])[:20], "broken.npz": b"PK", "broken.parquet": b"PAR1"}
    strays = {"README.md": b"# Uploads", ".DS_Store": b"\0\0\0\1Bud1", "._z.png": b"\0\5\x16\7"}
    for name, content in (broken | strays).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "pipe.png")
    judged = [
        *pictures,
        "portable",
        "two.npz#0",
        "two.npz#1",
        *(f"three.parquet#{i}" for i in range(3)),
    ]
    return tmp_path, dict.fromkeys(judged, False) | dict.fromkeys([*broken, "dangling"], True)


def test_no_file_is_skipped_in_silence(guard, uploads, capsys):
    folder, expected = uploads
    found = {
        os.path.relpath(name, folder): bool(verdict.error)
        for names, verdicts in guard.stream(folder)
        for name, verdict in zip(names, verdicts, strict=True)
    }
    assert found == expected
    assert "Passed over 4 files" in capsys.readouterr().err
    assert len(guard.check(folder)) == len(expected)


def test_the_command_counts_what_it_passed_over(cli, run, files, uploads):
    done = cli(
        "check",
        run / "detector.safetensors",
        uploads[0],
        "--model",
        files.model,
        "--format",
        "json",
    )
    assert (done.status, len(done.out.splitlines())) == (2, len(uploads[1]))
    assert "4 could not be judged. Passed over 4 files" in done.err


def test_a_folder_that_cannot_be_listed_gets_an_error_verdict(guard, tmp_path, monkeypatch):
    material.write_pngs(tmp_path, IMAGES[:2], ["a.png", "locked/b.png"])
    listdir = os.listdir

    def guarded(path):
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", guarded)
    assert [bool(error) for error in guard.check(tmp_path).error] == [False, True]


def test_verdicts_are_indexed_like_an_array(guard):
    verdicts = guard.check([io.BytesIO(encode(IMAGES[0])), b"junk"])
    assert (verdicts[0].label, verdicts[0].error, verdicts[-1].flagged) == (LABELS[0], None, True)
    assert verdicts[np.array([False, True])].label.tolist() == [-1]
    assert [verdict.label for verdict in verdicts] == [LABELS[0], -1]
