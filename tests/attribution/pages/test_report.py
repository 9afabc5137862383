import html
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import writers
from teachercache.attribution import AttributeConfig, attribute
from teachercache.attribution.pages import drawings

MARKUP = "<img/src=x/onerror=document.title='ran'><script>document.title='ran'</script>"
NAME = "</title><script>document.title='ran'</script> $x^$ {{7*7}} 日本\x01"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture
def report(candidates, tagger):
    def marked(name, seed):
        rows = [
            row | {"output": row["output"].replace("and the", f"and {MARKUP} the")}
            for row in writers.answers("a", seed)
        ]
        return writers.save(Path(name), rows)

    teachers = {NAME: marked("teacher.jsonl", 1), "b": candidates["b"], "c": candidates["c"]}
    return attribute(marked("<b>student.jsonl", 2), teachers, AttributeConfig(tagger=tagger)).report


def test_the_report_is_self_contained_and_its_text_stays_text(report):
    page = report.read_text(encoding="utf-8")
    assert "it is likeliest &lt;/title&gt;" in page
    assert "{{7*7}}" in page
    assert "<mark" in page
    assert re.findall("<script|<b>|<img/", page) == []
    assert {link[:5] for link in re.findall(r'(?:src|href)="(.*?)"', page)} == {"data:"}


def test_the_reports_examples_are_of_templates_that_rivals_use_less(report):
    page = html.unescape(report.read_text(encoding="utf-8"))
    rates = [list(map(float, found)) for found in re.findall(r"([\d.]+) in 10,000\D+([\d.]+)\D+([\d.]+)", page)]
    assert [min(ours, theirs) > others for ours, theirs, others in rates] == [True] * 4


def test_a_report_has_no_folders(candidates):
    Path("clients/north").mkdir(parents=True)
    student = writers.save(Path("clients/north/mail.jsonl"), writers.answers("a", 1, range(30)))
    page = attribute(student, candidates).report.read_text(encoding="utf-8")
    assert "mail.jsonl" in page
    assert "clients" not in page
    assert candidates["a"].parent.name not in page


def test_a_figure_holds_any_name_as_text():
    image = ElementTree.fromstring(drawings.grids({"": np.eye(1)}, ["<b> $x^$ 日本\x01"], ["a"]))
    assert "<b> $x^$ 日本" in "".join(image.itertext())


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_shows_the_report_and_runs_nothing(report):
    """With the page's policy taken out, so that the escaping is tested by itself, and with a probe of the images."""
    probe = "<script>onload=()=>document.body.append('drawn:', [...document.images].map(i=>i.naturalWidth>0))</script>"
    page = re.sub("<meta http-equiv.*?>", "", report.read_text(encoding="utf-8"))
    Path("open.html").write_text(page + probe, encoding="utf-8")
    Path("closed.html").write_text(report.read_text(encoding="utf-8") + probe, encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND", "--user-data-dir=profile"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium will not start as root without it

    def shown(name):
        command = [BROWSER, *flags, "--dump-dom", Path(name).absolute().as_uri()]
        return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=90, check=True).stdout

    opened = shown("open.html")
    assert "<title>Who taught &lt;b&gt;student.jsonl?</title>" in opened
    assert "drawn:true</body>" in opened
    assert "drawn:true" not in shown("closed.html")
