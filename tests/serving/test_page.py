"""The page at `GET /`, in headless Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

import spanloom
from tests.conftest import require_program
from tests.reports.conftest import ARABIC, MARKUP
from tests.serving.servers import serving, write_model

pytestmark = pytest.mark.slow

TEXT = f"😀 the fox {MARKUP}\n  is a 😀 very old saw"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=require_program("chromium"), args=[only_loopback])


@pytest.fixture
def open_page(browser):
    """A function that opens a server's page. The page may ask only that server, and cause no error or dialog."""
    page = browser.new_page()
    requests = []
    problems = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: "status of 4" in message.text or problems.append(message.text))
    for name in ("pageerror", "dialog"):
        page.on(name, lambda event: problems.append(event))

    def open_server(server):
        page.goto(server.url)
        return page

    yield open_server
    assert not problems and all(url.startswith(page.url) for url in requests)
    assert page.locator("script").count() == 1 and not page.locator("img").count()
    page.close()


def run(page, *texts):
    for index, text in enumerate(texts):
        page.locator("textarea").nth(index).fill(text)
    with page.expect_response(lambda response: response.request.method == "POST"):
        page.click("button")
    expect(page.locator("button")).to_be_enabled()


def test_labels_are_bars_and_stay_text(tiny_bert, tmp_path, open_page):
    folder = write_model(tmp_path / "<img>", tiny_bert, "label", [MARKUP, ARABIC, "tool"], ["{<img>}", "{body}"])
    expected = spanloom.load(folder).probabilities({"<img>": "a", "body": TEXT})
    ranked = sorted(expected, key=expected.get, reverse=True)
    with serving(folder) as server:
        page = open_page(server)
        run(page, "a", TEXT)
        assert page.inner_text("h1") == str(folder)
        assert page.locator("#fields span").all_inner_texts() == ["<img>", "body"]
        assert page.locator(".bars bdi").all_inner_texts() == ranked
        full = page.locator(".track").first.bounding_box()["width"]
        shares = [bar.bounding_box()["width"] / full for bar in page.locator(".bar").all()]
        assert shares == pytest.approx([expected[label] for label in ranked], abs=0.002)
        assert "read only 32 tokens" in page.inner_text("#result")
        run(page, "", " ")
        assert "has no text" in page.inner_text("#error") and not page.locator(".bar").count()


def test_entities_are_marked_by_code_points(server_of, model_of, open_page):
    page = open_page(server_of("entities"))
    run(page, TEXT)
    expected = spanloom.load(model_of("entities")).predict(TEXT)
    marks = [(mark.text_content(), mark.get_attribute("data-type")) for mark in page.locator("mark").all()]
    assert len(marks) > 2 and marks == [(entity["text"], entity["type"]) for entity in expected]
    assert page.inner_text("#result .text") == TEXT


def test_right_to_left_text_runs_from_the_right(server_of, open_page):
    page = open_page(server_of("parts of speech"))
    for text, is_from_right in [(f"@user {ARABIC} {ARABIC}", True), (f"{ARABIC[:3]} is the very old fox here", False)]:
        run(page, text)
        lefts = [mark.bounding_box()["x"] for mark in page.locator("mark").all()]
        assert len(lefts) == 7 and lefts == sorted(lefts, reverse=is_from_right)
        expect(page.locator("textarea")).to_have_css("direction", "rtl" if is_from_right else "ltr")


def test_an_answer_is_marked_in_its_context(server_of, model_of, open_page):
    page = open_page(server_of("span"))
    run(page, "a fox", TEXT)
    answer = spanloom.load(model_of("span")).predict({"query": "a fox", "passage": TEXT})["answer"]
    assert page.text_content("mark") == answer
    assert page.locator("#result .text").all_text_contents() == [answer, TEXT]


def test_a_written_label_is_shown_with_the_probabilities(server_of, model_of, open_page):
    page = open_page(server_of("written label"))
    run(page, "the fox")
    assert page.text_content("#result .text") == spanloom.load(model_of("written label")).predict("the fox")
    assert page.locator(".bar").count() == 3


def test_each_mask_has_its_candidates(server_of, open_page):
    page = open_page(server_of("masks"))
    run(page, "the [MASK] is [MASK]")
    assert (page.locator(".bars").count(), page.locator(".bar").count()) == (2, 10)


def test_the_page_asks_for_the_key(model_of, open_page):
    with serving(model_of("number"), api_key="sesame") as server:
        page = open_page(server)
        page.fill("#key input", "wrong")
        page.click("button")
        expect(page.locator("#error")).to_have_text("That is not the server's key.")
        page.fill("#key input", "sesame")
        page.press("#key input", "Enter")
        page.fill("textarea", "the fox")
        page.press("textarea", "Control+Enter")
        assert float(page.inner_text("#result .text")) == float(spanloom.load(model_of("number")).predict("the fox"))
