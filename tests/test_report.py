import json
import re
from collections import OrderedDict
from functools import cache
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import nxp_backend
from nxp_backend import memory, tflite
from nxp_backend.accuracy.fidelity import OutputFidelity
from nxp_backend.report import Report
from nxp_backend.report.terminal import draw
from testkit.harness import Function, channels_last, compile_fast
from testkit.judge import micro_arena

AWKWARD = "<img src=x onerror=a>[bold]{{7*7}}[/x]&amp;\x1b[2J"


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.out = nn.Conv2d(4, 16, 3), nn.Conv2d(4, 16, 1), nn.Conv2d(32, 128, 3)

    def forward(self, x):
        return self.out(torch.cat([self.left(x), nn.functional.max_pool2d(self.right(x), 3, 1)], 1))


@cache
def branches(target="mcxn94x", budget=100_000):
    torch.manual_seed(0)
    return compile_fast(Branches(), [(1, 4, 12, 12)], layout=channels_last, target=target, sram_budget=budget)[0]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_cpu_operators_are_cheap_and_say_what_to_do(monkeypatch):
    compiled, _ = compile_fast(Function(lambda f, x: torch.atan2(f(x), x), nn.Linear(4, 4)), [(1, 4)])
    monkeypatch.setattr(type(compiled.program), "file", None)
    monkeypatch.setattr(memory, "live_bytes", None)
    monkeypatch.setattr(compiled, "diagnose", None)
    (item,) = compiled.report.cpu_operators
    assert item.operator == "aten.atan2" and re.fullmatch(r"\w+\.py:\d+", item.source)
    assert str(item) == f"aten.atan2 ({item.source}): {item.reason}"
    assert "move it into the code around the model" in item.remedy


def test_a_limit_gets_a_remedy_of_its_own():
    compiled, _ = compile_fast(Function(lambda x: (9 * x).softmax(1)), [(1, 3000)])
    assert "within that limit" in compiled.report.cpu_operators[0].remedy


def test_ram_is_what_the_runtimes_take(tmp_path):
    compiled = branches()
    ram, flash = compiled.report.ram, compiled.report.flash
    (tmp_path / "m.tflite").write_bytes(compiled.partitions[0].tflite)
    counted = micro_arena(tmp_path / "m.tflite")
    assert ram.activation_bytes == counted["head"] and ram.arena_bytes >= counted["total"]
    assert ram.executorch_bytes >= 5 * 4 * 12 * 12
    assert (ram.total_bytes, ram.budget_bytes) == (ram.arena_bytes + ram.executorch_bytes, 100_000)
    assert (flash.file_bytes, flash.chip_bytes) == (len(compiled.pte), 2 << 20)
    assert flash.weight_bytes == sum(p.numel() * (4 if p.dim() == 1 else 1) for p in Branches().parameters())


def test_the_two_plans_are_kept_apart():
    report = branches().report
    (partition,) = report.partitions
    assert [(f.outcome, f.bytes_saved) for f in partition.offline.fusions] == [("skipped", 0)] * 2
    assert [(f.outcome, f.bytes_saved) for f in partition.strided.fusions] == [("made", 1600)] * 2
    assert [(found.subject, found.count) for found in report.assumptions] == [("Strided views", 2)]
    assert re.search(r"Offline plan +0 +0 +2 +0 .*\n +Strided plan +2 +0 +0 +3,200", report.to_text(full=True))


def test_the_default_text_is_the_verdict_and_what_needs_action(monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), nn.Upsample(scale_factor=2, mode="linear"), *(nn.Tanh() for _ in range(20)))
    compiled = compile_fast(model, [(1, 2, 4)], target="mcxn94x", keep_on_cpu=nn.Tanh)[0]
    monkeypatch.setattr(compiled, "diagnose", lambda: pytest.fail("the short report ran the model"))
    text = str(compiled.report)
    assert "runs RESIZE_BILINEAR" in text and "Take it out of keep_on_cpu" in text and "and 14 more" in text
    assert len(text.splitlines()) < 26 and len(str(branches().report).splitlines()) < 14
    assert not re.search(r"[1-9]([.,]?\d){3}", text)


def test_the_verdict_shows_the_worst_output_and_what_is_wrong_with_it():
    good = OutputFidelity("scores", 40, sqnr_db=31.26, held_back=29.04, held_back_samples=12, worst_part="column 3")
    poor = OutputFidelity("label", 40, agreement=0.5, far_samples=(7,))
    assert re.search(r"31.3 dB .*column 3.* 29.0 dB on 12 held", str(Report(branches().program, fidelity=[good])))
    text = " ".join(str(Report(branches().program, fidelity=[good, poor])).split())
    assert "50.0% agreement label, the worst" in text and "below 90.0%" in text and "outside the rest: 7." in text


def test_an_assumed_operator_is_named_only_where_it_is_assumed():
    model = nn.Sequential(OrderedDict(fc=nn.Linear(4, 4), up=nn.Upsample(scale_factor=2, mode="linear")))
    found = {t: compile_fast(model, [(1, 2, 4)], target=t)[0].report.assumptions for t in ("mcxn94x", "imxrt700")}
    assert [(item.subject, item.first.module) for item in found["mcxn94x"]] == [("RESIZE_BILINEAR", "up")]
    assert found["imxrt700"] == []


def test_cycles_are_called_estimates():
    report = branches().report
    assert report.estimate.cycles == sum(layer.estimated_cycles for layer in report.layers)
    assert "Cycles are estimates" in report.to_text(full=True) and "Cycles are estimates" in Page(report.to_html()).text
    other = branches("imx93", None).report
    assert other.estimate.leave_one_out_error is None and "Vela's estimates" in other.to_text(full=True)


def test_the_dict_is_plain_json_with_fidelity_and_noise(tmp_path):
    report = branches().report
    found = report.to_dict()
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert found["fidelity"][0]["sqnr_db"] == branches().fidelity[0].sqnr_db
    assert {"left", "right", "out"} <= {layer["module"] for layer in found["noise"]}
    report.save(tmp_path / "r.JSON")
    assert json.loads((tmp_path / "r.JSON").read_text()) == found


def test_saved_files_tell_what_their_bytes_hold():
    compiled = branches()
    full, payload = compiled.report, compiled.partitions[0].tflite
    saved, bare = nxp_backend.inspect(compiled.pte), nxp_backend.inspect(payload, "mcxn94x")
    assert (saved.flash, saved.ram.total_bytes, saved.inputs) == (full.flash, full.ram.total_bytes, full.inputs)
    for report in (saved, bare):
        assert (report.layers, report.estimate, report.fidelity) == (full.layers, full.estimate, [])
        assert sum(fusion.bytes_saved for fusion in report.partitions[0].strided.fusions) == 3200
    foreign = nxp_backend.inspect(tflite.without_plans(payload))
    assert foreign.ram.arena_bytes >= bare.ram.arena_bytes and "<polyline" in foreign.to_html()


def test_a_saved_file_shows_the_pads_that_were_fused():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.Conv2d(8, 128, 1))
    compiled, _ = compile_fast(model, [(1, 8, 16, 16)], layout=channels_last)
    (planned,), (saved,) = compiled.report.partitions, nxp_backend.inspect(compiled.partitions[0].tflite).partitions
    assert "pad" in {fusion.kind for fusion in planned.strided.fusions}
    assert (saved.offline.fusions, saved.strided.fusions) == (planned.offline.fusions, planned.strided.fusions)


def test_a_narrow_terminal_gets_whole_names_and_sentences():
    lines = [line.plain for line in draw(branches().report, full=True, width=72)]
    assert max(map(len, lines)) <= 72 and all(line == line.rstrip() for line in lines if line.strip())
    assert "MAX_POOL_2D" in str(lines) and branches().report.assumptions[0].detail in " ".join(" ".join(lines).split())


def test_the_page_stands_alone_and_draws_every_tensor():
    report = branches().report
    html = report.to_html()
    tags = Page(html).tags
    assert not re.search(r"https?:|url\(|@import", html)
    assert all(attributes.get("href", "#").startswith("#") and "src" not in attributes for _, attributes in tags)
    drawn = [attributes for tag, attributes in tags if tag == "rect" and attributes["class"]]
    assert len(drawn) == 2 * len(memory.lifetimes(branches().partitions[0].plan.graph))


def test_names_stay_text():
    model = nn.Sequential(OrderedDict({AWKWARD: nn.Linear(4, 4), f"2{AWKWARD}": nn.Tanh()}))
    report = compile_fast(model, [(1, 4)], keep_on_cpu=nn.Tanh)[0].report
    report.title, shown = AWKWARD, AWKWARD.replace("\x1b", r"\x1b")
    page = Page(report.to_html())
    assert "img" not in {tag for tag, _ in page.tags}
    for text in (page.text, report.to_text(full=True)):
        assert text.count(shown) >= 3 and "\x1b" not in text


@pytest.mark.parametrize("body", [lambda x: torch.atan2(x, x), lambda x: x.argsort()])
def test_a_model_with_nothing_on_the_npu_has_a_report(body):
    report = compile_fast(Function(body), [(1, 4)])[0].report
    assert "Nothing on the NPU" in str(report) and "Nothing on the NPU" in report.to_html()
    assert report.to_dict()["partitions"] == []
