"""Runs every snippet in the docs, and the examples."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# What CI itself has just run to get here.
SET_UP = ("./dev ", "pip install ")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    shutil.copy(ROOT / "examples" / "keras_rings.tflite", tmp_path)
    namespace = {"__name__": "__main__"}
    for language, code in SNIPPET.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif not code.startswith(SET_UP):
            subprocess.run(["bash", "-euc", code], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def run_example(name, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_export_script_example(tmp_path, monkeypatch, capsys):
    assert "Left on the CPU: nothing" in run_example("export_script.py", tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize("name", ["sensor.py", "audio_stream.py", "camera_detector.py"])
def test_product_example_keeps_its_score_and_ends_in_board_files(name, tmp_path, monkeypatch, capsys):
    scores = re.search(r"([\d.]+) in float, ([\d.]+) compiled", run_example(name, tmp_path, monkeypatch, capsys))
    assert float(scores[2]) > float(scores[1]) - 0.02 > 0.85
    assert len(list(tmp_path.glob("board/*.tflite"))) == 1


def test_keras_example_shrinks_its_file_and_ends_in_board_files(tmp_path, monkeypatch, capsys):
    assert "The original sees a ring, and the new file a ring" in run_example(
        "keras_file.py", tmp_path, monkeypatch, capsys
    )
    assert (tmp_path / "board" / "rings.tflite").read_bytes() == (tmp_path / "rings_mcxn94x.tflite").read_bytes()


def test_mobilenet_example_names_the_cat(tmp_path, monkeypatch, capsys):
    *_, by_float, by_pte = run_example("mobilenet_v2.py", tmp_path, monkeypatch, capsys).splitlines()
    assert " cat" in by_float
    assert " cat" in by_pte
