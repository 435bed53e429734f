"""The page of `rankrun report --html`, as a real browser lays it out."""

import itertools

import pytest
from support import made_up_job
from support.browser import Browser
from support.running import ROOT

pytestmark = pytest.mark.slow
MARKUP = """</script></style></title></pre>"'><img src=x onerror="document.title='taken'">&lt;"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


def page_of(cli, folder):
    cli.run("report", folder, "--html", "page.html").ok()
    return cli.folder / "page.html"


def assert_fits(browser):
    """Nothing needs scrolling sideways, and no label is tiny or lies on its neighbour."""
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert min(browser.each("main *:not(i)", "parseFloat(getComputedStyle(one).fontSize)")) >= 12
    boxes = "[...one.children].map(child => child.getBoundingClientRect().toJSON())"
    for labels in browser.each(".ticks", boxes):
        assert len(labels) > 2 and all(a["right"] < b["left"] for a, b in itertools.pairwise(labels))
    assert min(browser.each("svg", "one.getBoundingClientRect().width")) > 130


@pytest.mark.keeps_processes
@pytest.mark.parametrize("size", [4, 1000, 8192])
def test_the_culprits_stand_out_at_any_size(cli, browser, size):
    slow, bad = made_up_job.culprits(size)
    page = page_of(cli, made_up_job.write(cli.folder / "logs", size))
    assert page.stat().st_size < 200_000
    browser.open(page)
    assert browser.each("h1") == ["✕\nThe job failed after 20 min, with 1 restart and 1 finding"]
    assert browser.each("h3", "one.firstChild.data") == ["Root cause", "Straggler"]
    assert browser.each("h2") == [
        *("Ranks over time", "Step time and memory", "Hottest lines", "Attempts"),
        f"The end of rank {bad}'s log, in attempt 2",
    ]
    assert browser.each(".finding", "one.getBoundingClientRect().bottom < innerHeight") == [True]
    assert browser.each(".name.notable span") == [f"rank {slow}", f"rank {bad}"]
    assert f"Rank {slow} spent most of its extra time at data.py:19." in browser.each(".note")[0]
    # What is painted a quarter down each lane, two thirds through the job.
    painted = """(one.scrollIntoView(), box = one.getBoundingClientRect(),
        document.elementFromPoint(box.x + box.width * 2 / 3, box.y + box.height / 4).getAttribute("class"))"""
    lanes = dict(zip(browser.each(".name span"), browser.each(".lane", painted), strict=True))
    assert lanes.pop(f"rank {slow}") == "loading" and set(lanes.values()) == {"waiting"} and len(lanes) < 24
    assert browser.each(".lane .cause", "one.title") == [f"rank {bad}: exit code 1"] * 2
    assert browser.each("figcaption")[:3] == [
        "Step time (ms)",
        "Waiting for other ranks (% of the time)",
        "Memory (GB)",
    ]
    # The slow steps take 560 ms, and the axis goes to 600.
    assert browser.each("#step_seconds .yaxis span")[-1] == "600"
    [top] = browser.each("#step_seconds .median", "one.getBBox().y / one.parentNode.viewBox.baseVal.height")
    assert 600 * (1 - top) == pytest.approx(560, abs=12)
    assert browser.each(".log")[0].startswith("step 700 in the end")
    assert_fits(browser)
    colours = browser.each("body", "[getComputedStyle(one).color, getComputedStyle(one).backgroundColor]")
    browser.open(page, width=360, scheme="dark")
    assert_fits(browser)
    dark = browser.each("body", "[getComputedStyle(one).color, getComputedStyle(one).backgroundColor]")
    ink, paper, dark_ink, dark_paper = (int(one[4:].split(",")[1]) for one in colours[0] + dark[0])
    assert paper - ink > 180 and dark_ink - dark_paper > 180


@pytest.mark.keeps_processes
def test_names_and_logs_stay_text_and_nothing_is_loaded(cli, browser):
    text = f"{MARKUP}\x1b[31mred\x1b[0m\x1b]0;title\x07\udcff\x00\u202e" + "x" * 40
    page = page_of(cli, made_up_job.write(cli.folder / "logs", 4, text))
    browser.open(page, width=360)
    shown = MARKUP + r"red\xff\x00\u202ex"
    places = "title .eyebrow .command .facts .message .pre .finding .name .hot .ends .log"
    for selector in places.split():
        assert shown in browser.each(selector, "one.textContent")[0], selector
    assert browser.each("img, script, [onerror], [src], [href]") == []
    assert [one["request"]["url"] for one in browser.heard("Network.requestWillBeSent")] == [page.as_uri()]
    assert browser.heard("Log.entryAdded") == []
    assert_fits(browser)
    # Even markup that had got in could load nothing.
    refused = browser.evaluate("""new Promise(done => {
        addEventListener("securitypolicyviolation", event => done(event.effectiveDirective));
        document.body.innerHTML = '<img src="beside.png">' })""")
    assert refused == "img-src"


@pytest.mark.keeps_processes
def test_a_report_of_the_first_release_makes_a_page(cli, browser):
    browser.open(page_of(cli, ROOT / "tests/records/logs_of_7779bf4"), width=360)
    assert browser.each("h1")[0].endswith("The job failed after 1.2 s, with 1 restart")
    assert browser.each(".message") == ["ValueError: bad batch 1"]
    assert "the rankrun that ran this job took no samples" in browser.each(".note")[0]
    assert browser.each(".lane .mark", "one.title") == ["rank 0: SIGTERM"] * 2 + ["rank 1: exit code 1"] * 2
    assert "ValueError: bad batch 0" in browser.each(".ends")[0]
    assert browser.each(".log")[0].endswith("ValueError: bad batch 1")
    assert_fits(browser)
