import json
import subprocess
from html import unescape

import pytest

from tests.harness.tools import tool
from tests.metrics import documents

# The page allows no script, so another page looks at it, and leaves what it finds where --dump-dom shows it.
PROBE = """<iframe src="model.html" width="1100"></iframe><iframe src="program.html" width="1100"></iframe>
<script>addEventListener("load", () => {
  document.documentElement.dataset.probe = JSON.stringify(Array.from(frames, ({document, performance, innerWidth}) => ({
    title: document.title,
    text: document.body.innerText,
    injected: document.querySelectorAll("img, marquee, [onerror]").length,
    fetched: performance.getEntriesByType("resource").length,
    curves: [...document.querySelectorAll("polyline")].filter(line => line.getBoundingClientRect().height > 20).length,
    overflows: document.documentElement.scrollWidth > innerWidth,
  })));
})</script>"""


def _write_output(folder, first="conv", *, planned=True):
    folder.mkdir(parents=True)
    files = {"graph.json": documents.graph(first), "plan.json": documents.plan(first)} if planned else {}
    for name, document in (files | {"result.json": documents.report(first)}).items():
        (folder / name).write_text(document.model_dump_json())
    return folder


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_folder_and_a_cluster_job_give_the_same_page(job, terminal, tmp_path):
    job.set_status(state="Succeeded")
    job.add_record(documents.graph(), documents.plan(), documents.report())
    text = terminal.run("report", _write_output(tmp_path / "net"))
    assert "The slowest layer is conv" in text and text.endswith("Wrote net-report.html\n")
    (tmp_path / "net/result.json").unlink()
    terminal.run("report", "net", "--html", "cluster.html", *job.flags)
    assert (tmp_path / "cluster.html").read_text() == (tmp_path / "net-report.html").read_text()


def test_json_has_times_placement_and_the_loss_curve_and_writes_no_page(terminal, tmp_path):
    data = terminal.json("report", _write_output(tmp_path / "net"))
    dense = {"mode": "Hosted", "runsOn": "ps-0", "forwardSeconds": 0.002, "predictedSeconds": 0.02, "parameters": 5000}
    assert dense.items() <= data["layers"][1].items()
    assert [point["loss"] for point in data["history"]] == [1.0, 0.25]
    assert list(tmp_path.glob("*.html")) == []


def test_what_cannot_be_read_or_written_exits_2_and_names_the_path(terminal, tmp_path):
    folder = _write_output(tmp_path / "net")
    assert "nowhere/page.html: No such file" in terminal.run("report", folder, "--html", "nowhere/page.html", code=2)
    assert "out/net is neither a folder nor" in terminal.run("report", "out/net", code=2)
    (folder / "result.json").write_text('{"steps": -1}')
    assert "result.json: steps" in terminal.run("report", folder, code=2)
    (folder / "result.json").unlink()
    assert "has no result.json" in terminal.run("report", folder, code=2)


def test_a_job_with_nothing_to_show_says_so(job, terminal):
    assert "has no plan or report yet" in terminal.run("report", "net", *job.flags, code=1)


@pytest.mark.browser
def test_in_a_browser_the_page_shows_times_and_loss_and_names_stay_text(terminal, tmp_path):
    name, layer = '"it\'s" <marquee>&amp;', documents.AWKWARD.replace("\x1b[2J ", "")
    for kind in ("model", "program"):
        folder = _write_output(tmp_path / kind / name, layer, planned=kind == "model")
        terminal.run("report", folder, "--html", f"{kind}.html")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--user-data-dir=profile"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    command = [tool("chromium"), *flags, *offline, "--dump-dom", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    model, program = json.loads(unescape(dom.split('data-probe="')[1].split('"')[0]))

    for seen in (model, program):
        assert (seen["injected"], seen["fetched"], seen["overflows"]) == (0, 0, False)
        assert name in seen["title"] and name in seen["text"]
        assert f"The slowest layer is {layer}: it takes 80 ms" in seen["text"]
        assert seen["text"].count(layer) >= 2 and "88 ms" in seen["text"]
        assert seen["curves"] >= 1
    assert "Hosted" in model["text"]
