"""The page, in a real browser."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from rlexp.report.build import write_report
from rlexp.types import Sample
from tests.report.recorded import noisy, record

BROWSER, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
HOSTILE = "</script><img src=x onerror=alert(1)><b>%{y}</b>"
QUIET = ("background-networking", "component-update", "sync", "gpu", "quic", "dev-shm-usage")

pytestmark = pytest.mark.skipif(not (BROWSER and DRIVER), reason="needs chromium and chromedriver")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    tokens = ("fine", HOSTILE)
    sample = Sample(
        HOSTILE, "".join(tokens), 1.0, (1,), (2, 3), (-1, -1), (-1, -1.5), 0, {}, tokens
    )
    for seed, size in ((0, "1"), (1, "1"), (0, HOSTILE), (1, HOSTILE)):
        options = noisy(seed, 0.6 + seed / 10) | {"samples": [sample], "parallelism__tp_size": size}
        record(folder / f"{len(size)}-{seed}", **options)
    write_report([folder], folder)

    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    flags = ["headless", "no-first-run", "host-resolver-rules=MAP * ~NOTFOUND"]
    for flag in (
        *flags,
        *(f"disable-{name}" for name in QUIET),
        *["no-sandbox"] * (not os.geteuid()),
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        driver.set_window_size(1280, 900)
        driver.get((folder / "report.html").as_uri())
        yield driver


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def test_a_chart_can_be_hovered_zoomed_and_thinned_out(browser):
    def lines():
        return find(browser, "#chart-reward figure:first-child .js-line")

    assert len(lines()) == 2 * 3  # each with the two edges of its band
    find(browser, "#legend input")[0].click()
    assert len(lines()) == 3
    place = """const plot = document.querySelector('.js-plotly-plot');
        const {xaxis: x, yaxis: y} = plot._fullLayout;
        return [x.l2p(6) - x._length / 2, y.l2p(plot.data[5].y[5]) - y._length / 2]"""
    area = find(browser, "#chart-reward .nsewdrag")[0]
    ActionChains(browser).move_to_element_with_offset(
        area, *browser.execute_script(place)
    ).perform()
    (tip,) = WebDriverWait(browser, 10).until(lambda _: find(browser, ".hovertext"))
    assert f"tp_size={HOSTILE}step 6" in tip.text

    span = "return document.querySelector('.js-plotly-plot').layout.xaxis.range"
    whole = browser.execute_script(span)
    ActionChains(browser).click_and_hold(area).move_by_offset(90, 60).release().perform()
    WebDriverWait(browser, 10).until(lambda _: browser.execute_script(span)[0] > whole[0] + 3)


def test_samples_stay_text_and_are_shaded_by_their_mismatch(browser):
    Select(browser.find_element(By.ID, "step")).select_by_visible_text("3")
    (card,) = find(browser, ".sample")
    assert card.find_element(By.CLASS_NAME, "prompt").text == HOSTILE
    fine, wrong = find(browser, ".completion span")
    assert wrong.text == HOSTILE
    assert fine.value_of_css_property("background-color").endswith(", 0)")
    assert wrong.value_of_css_property("background-color").endswith(", 0.6)")
    assert find(browser, "img, b") == []


def test_it_fits_a_phone_with_no_console_error_and_no_request(browser):
    phone = {"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    browser.refresh()
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 375
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    ]
    assert {url for url in asked if not url.startswith(("data:", "chrome"))} == {
        browser.current_url
    }
