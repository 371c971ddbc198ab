import csv
import io
import re

import material
import pytest

from scoreguard.errors import OutputError
from scoreguard.images.decode import to_pillow
from scoreguard.report import review


def names_in(page):
    return re.findall(r'<div class="name">(.*?)</div>', page.read_text())


def test_it_shows_the_flagged_images_most_suspicious_first(run, files, mixed, cli, tmp_path):
    names = [f"<script>{number}.png" for number in range(20)]
    folder, page = material.write_pngs(tmp_path / "in", mixed[30:50], names), tmp_path / "a.html"
    (folder / "broken.png").write_bytes(b"no image")
    words = "check", run / "detector.safetensors", folder, "--model", files.model, "--report"
    rows = list(csv.DictReader(io.StringIO(cli(*words, page, "--format", "csv").out)))
    assert all(bool(row["reason"]) == (row["flagged"] == "true") for row in rows)
    flagged = [row for row in rows if row["reason"] not in ("", "error")]
    flagged.sort(key=lambda row: -float(row["score"]))
    assert names_in(page) == [row["path"].replace("<script>", "&lt;script&gt;") for row in flagged]
    text = page.read_text()
    assert text.count("<img") == len(flagged) > 5
    assert "<script" not in text
    assert "broken.png</span>: empty, or not an image" in text
    assert "already exists" in cli(*words, page).err
    assert "is an input" in cli(*words, folder / names[0], "--overwrite").err


def test_it_keeps_only_the_most_suspicious(guard, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr(review, "MOST_SHOWN", 3)
    verdicts = guard.check(mixed, report=tmp_path / "a.html")
    assert names_in(tmp_path / "a.html") == list(map(str, (-verdicts.score).argsort()[:3]))
    assert f"{verdicts.flagged.sum()} of 80 images" in (tmp_path / "a.html").read_text()
    with pytest.raises(OutputError, match="is a folder"):
        guard.check(mixed, report=tmp_path, overwrite=True)


def test_it_shows_the_reading_that_was_flagged(guard, mixed, tmp_path):
    order = guard.check(mixed).score.argsort()
    clean, attacked = (to_pillow(mixed[order[end]]) for end in (0, -1))
    file = material.saved(clean, save_all=True, append_images=[attacked])
    assert guard.check([file], report=tmp_path / "a.html")[0].reason == "frame"
    assert len(set(re.findall('src="(.*?)"', (tmp_path / "a.html").read_text()))) == 2
