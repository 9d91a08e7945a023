"""The report of a real run, in headless Chromium."""

import shutil
from pathlib import Path

import pytest

from tests.kit import (
    PLANT_COLUMNS,
    image_model,
    picture,
    plain_labels,
    plants,
    right,
    run,
    text_model,
    texts,
    write,
    wrong,
)

HOSTILE = "<script>document.title='x'</script><img src=x onerror=alert(1)> {{7*7}} &amp; ba"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path, monkeypatch):
    """Open a folder's report, which must load nothing else and log no complaint."""
    monkeypatch.chdir(tmp_path)
    page, requests, complaints = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def open_report(folder):
        address = Path(f"{folder}.pintune/report.html").resolve().as_uri()
        page.goto(address)
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert complaints == []
        return page

    yield open_report
    page.close()


def test_it_shows_fixes_flips_margins_convergence_and_limits(show):
    model, unseen = text_model(Path("m")), texts(120, 2)
    fixes = wrong(model, texts(8, 1))
    held_out = right(model, unseen[:60]) + wrong(model, unseen[60:])
    files = ["--learn", write("l.csv", "text,label", fixes)]
    files += ["--holdout", write("h.csv", "text,label", held_out)]
    run("fix", model, *files, "--out", "v")
    page = show("v")
    assert page.inner_text("h1") == "All 8 pins hold"
    assert page.locator("#fixes .text").all_inner_texts() == [text for text, _ in fixes]
    assert page.locator("#fixes td:nth-child(3) .bad").count() == 8
    assert page.locator("#fixes td:nth-child(4) .good").count() == 8
    both = zip(unseen, plain_labels(model, unseen), plain_labels("v", unseen), strict=True)
    flipped = [text for text, old, new in both if old != new]
    for name, half in [("negative", unseen[:60]), ("positive", unseen[60:])]:
        shown = page.locator(f"#{name}-flips .text").all_inner_texts()
        assert shown == [text for text in flipped if text in half] != []
    margins = [float(cell) for cell in page.locator("#pins td.number").all_inner_texts()]
    assert margins == sorted(margins)
    assert margins[0] > 0
    assert page.locator("#convergence i").first.bounding_box()["height"] > 0
    assert "start: 8" in page.inner_text("#convergence")
    assert page.locator("#convergence .bars span").last.get_attribute("title").endswith(": 0")
    assert "without a pin" in page.inner_text("#limits")
    order = page.locator("section").evaluate_all("all => all.map(section => section.id)")
    assert order[:4] == ["confidence", "holdout", "fixes", "positive-flips"]
    assert page.locator("#confidence h3").all_inner_texts() == ["Fixes (8)", "Held-out rows (120)"]


def test_users_text_stays_text_and_fits_a_phone(show):
    model = text_model(Path("m"), labels=("<b>no</b>", "yes"))
    learn = write("<i>.csv", "text,label", [(HOSTILE, 0), ("ba" * 200, 1)])
    run("fix", model, "--learn", learn, "--truncate", "--out", "v")
    page = show("v")
    assert HOSTILE in page.locator("#fixes .text").all_inner_texts()
    assert "<b>no</b>" in page.inner_text("#fixes")
    assert "<i>.csv" in page.inner_text("#rounds")
    assert page.locator("script, img").count() == 0
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_pictures_are_inside_the_file(show):
    for seed, label in enumerate(["cat", "dog"]):
        picture(Path(f"fixes/{label}/a.png"), seed)
    run("fix", image_model(Path("m")), "--learn", "fixes", "--out", "v")
    shutil.rmtree("fixes")
    images = show("v").locator("#fixes img")
    assert images.evaluate_all("all => all.map(image => image.naturalWidth)") == [40, 40]


def test_a_long_list_is_cut_and_says_so(show):
    table = write("t.csv", PLANT_COLUMNS, plants(300, 0))
    pins = run("fit", table, "--target", "kind", "--epochs", 30, "--out", "v", "--json").json[
        "pins"
    ]
    page = show("v")
    assert page.locator("#pins tbody tr").count() == 200
    assert f"200 of {pins} are shown" in page.inner_text("#pins")
    assert "soil=" in page.locator("#pins .text").first.inner_text()
