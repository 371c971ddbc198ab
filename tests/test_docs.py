"""Runs each page's Python and shell examples in order, in an empty folder."""

import re
import shlex

import pytest
from material import ROOT

PAGES = [
    "pytorch",
    pytest.param("hubs", marks=pytest.mark.hub),
    "onnx",
    "images",
    "scores",
    "deployment",
    "extending",
    "hardening",
    "monitor",
    "decisions",
]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    assert blocks
    names = {}
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page, "exec"), names)
            continue
        for line in code.splitlines():
            command, may_flag, _ = line.partition(" || test $? = 1")
            done = cli(*shlex.split(command.removeprefix("scoreguard ")))
            assert done.status in ((0, 1) if may_flag else (0,)), done.err


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
