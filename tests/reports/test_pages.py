"""Tests of the HTML reports, in headless Chromium where rendering matters."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

import spanloom
from spanloom.reports.curves import MAX_POINTS, training_charts
from spanloom.storage.lock import lock_folder
from tests.conftest import require_program
from tests.helpers import json_lines, write_csv
from tests.reports.conftest import ARABIC, MARKUP

pytestmark = pytest.mark.slow

RUN = "learning_rate-1e-2_seed-1"


@pytest.fixture(scope="module")
def open_page():
    """A function that opens a page offline, and asserts that it causes no request, error, log or dialog."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=require_program("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        context = browser.new_context(offline=True)

        def open_file(path):
            page = context.new_page()
            events = []
            for name in ("request", "pageerror", "console", "dialog"):
                page.on(name, lambda event: events.append(getattr(event, "url", event)))
            page.goto(path.as_uri())
            assert events == [path.as_uri()]
            return page

        yield open_file


def test_the_run_page_draws_charts_filters_rows_and_escapes_text(grid, open_page, tmp_path):
    run = shutil.copytree(grid / RUN, tmp_path / "run")
    path = next(run.glob("eval/test/*-0*.jsonl"))
    lines = json_lines(path)
    lines[0]["prediction"] = f"</td>{MARKUP}"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    page = open_page(spanloom.report(run))

    assert page.locator("figcaption").all_inner_texts() == [
        "loss",
        "learning rate",
        "gradient norm",
        "tokens per second",
        "kinds: accuracy",
        "kinds: f1_macro",
    ]
    assert all(line.bounding_box()["width"] > 100 for line in page.locator("polyline").all())
    assert page.locator(".selected").count() == 2 and "kinds, train: 120 rows" in page.inner_text("ul")
    assert sum(map(int, page.locator(".confusion td").all_inner_texts())) == len(lines)
    assert page.inner_text("pre").strip() == (run / "recipe.yaml").read_text().strip()

    rows = page.locator(".predictions tbody tr:visible")
    wrong = sum(line["prediction"] != line["target"] for line in lines)
    assert rows.count() == len(lines) > wrong > 0
    assert rows.first.locator("td").nth(3).inner_text() == f"</td>{MARKUP}"
    assert page.title() == "run · Spanloom" and page.locator("script").count() == 1 and not page.locator("img").count()
    page.check("[type=checkbox]")
    assert rows.count() == wrong
    page.uncheck("[type=checkbox]")
    page.fill("[type=search]", "ثَعلب")  # with a vowel mark that the text lacks
    assert rows.count() == 1 and ARABIC in rows.inner_text()
    directions = rows.locator("td").evaluate_all("cells => cells.map(cell => getComputedStyle(cell).direction)")
    assert directions[1:3] == ["rtl", "ltr"]


def test_the_comparison_page_plots_quality_against_cost_and_size(grid, open_page, read_results, tmp_path):
    larger = shutil.copytree(grid / RUN, tmp_path / "larger")
    (larger / "results.json").write_text(json.dumps(read_results(larger) | {"parameters": 10**8}))
    spanloom.compare([grid, larger], out=tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    x_labels = [svg.get_attribute("aria-label").rpartition(" by ")[2] for svg in page.locator("svg").all()]
    assert x_labels == ["cost", "parameters"]
    assert page.locator("circle:visible").count() == 6 and page.locator(".scores tbody tr").count() == 3


def test_a_run_in_progress_is_reported_from_its_results_so_far(grid, tmp_path):
    run = shutil.copytree(grid / RUN, tmp_path / "run", ignore=shutil.ignore_patterns("results.json", "test", "*.html"))
    with lock_folder(run), (run / "train.jsonl").open("a") as log:
        log.write('{"step": 41, "lo')
        log.flush()
        text = spanloom.report(run).read_text()
    assert "</bdi>, validation</h2>" in text and text.count("<svg") == 6


def test_a_long_log_gives_a_bounded_chart_that_keeps_its_spikes(tmp_path):
    line = '{{"step": {0}, "loss": {1}, "learning_rate": 0.01, "gradient_norm": 1, "tokens": {0}00, "seconds": {0}}}\n'
    (tmp_path / "log").write_text("".join(line.format(step, 90 if step == 777 else 2) for step in range(1, 100_001)))
    loss, *_, speed = training_charts(tmp_path / "log")
    assert len(loss.series[0]["line"].split()) == MAX_POINTS and loss.y_ticks[-1][1] == "80"
    assert "100" in dict(speed.y_ticks).values()


def test_a_number_is_a_mistake_if_it_is_off_by_more_than_the_mean_error(tiny_bert, tmp_path):
    file = write_csv(tmp_path / "rows.csv", ["text", "size"], [("a fox", n) for n in (0.0, 0.1, 0.2, 9.0)])
    task = {"train": file, "test": file, "input": "{text}", "target": "{size}", "predicts": "number"}
    spanloom.run({"model": tiny_bert, "tasks": {"sizes": task}, "train": {"steps": 1}}, out=tmp_path / "run")
    assert "1 of 4 outputs are off by more than the mean error" in (tmp_path / "run/report.html").read_text()
