"""The page as a browser builds it."""

import json
import os
import re
import shutil
import subprocess
from html import unescape

import pytest

from lightning_ft.cli.main import main
from tests.report.logs import many_faults, survived_fault, write

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = "</title></pre></svg><script>document.title = 'ran'</script><img src=x> &amp; \"quoted\""

# The report forbids scripts, so a page around it does the looking.
INSPECTOR = """<iframe src="report.html" width="1200" height="900"></iframe><output></output><script>
onload = () => {
  const frame = frames[0], all = (selector) => [...frame.document.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((element) => element.textContent);
  const marks = all("section > .wide .fault");
  document.querySelector("output").textContent = JSON.stringify({
    causes: texts(".cause"), hosts: texts(".host"), details: texts("pre"), goodput: texts(".goodput"),
    active: all("script, img, link, [src]").length,
    lanes: all("section > .wide .lane").length,
    visibleMarks: marks.filter((mark) => mark.getBoundingClientRect().height > 0).length,
    deadLinks: all("a").filter((a) => !frame.document.querySelector(a.getAttribute("href"))).length,
    overflow: frame.document.documentElement.scrollWidth > frame.innerWidth,
  });
};
</script>"""


def inspect(folder):
    (folder / "inspector.html").write_text(INSPECTOR)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + (" no-sandbox" if os.geteuid() == 0 else "")
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={folder / 'profile'}", (folder / "inspector.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(unescape(re.search("<output>(.*?)</output>", dom).group(1)))


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
def test_the_page_shows_a_thousand_faults_and_markup_as_text(tmp_path):
    *before, finished = many_faults(999)
    last = survived_fault(5000, 0, 999, cause=MARKUP, traceback=MARKUP, stacks="x" * 2000)
    write(tmp_path, [*before, *last, finished | {"time": last[-1]["time"]}])
    path = tmp_path / "ft_events" / "a.jsonl"
    path.write_text(path.read_text().replace('"host0"', json.dumps(MARKUP)) + '{"v": 1, "ti')
    assert main(["report", str(tmp_path)]) == 0

    page = inspect(tmp_path)
    assert page["causes"] == ["killed by SIGKILL"] * 999 + [MARKUP]
    assert (page["hosts"][-1], page["details"]) == (MARKUP, [f"{MARKUP}\n{'x' * 2000}"])
    assert (page["lanes"], page["visibleMarks"], page["goodput"]) == (3, 1000, ["80.0%"])
    assert (page["active"], page["deadLinks"], page["overflow"]) == (0, 0, False)
