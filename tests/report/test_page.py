"""The page, in a real browser."""

import json
import math
import os
import re
import shutil
from itertools import product

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

from rlexp.report.build import make_report, write_page, write_report
from rlexp.types import AgentContext, Sample
from tests.commands import read_lines, small, train
from tests.report.long_sweep import NOT_FINITE, PLANTED, SPIKE, record_long_sweep
from tests.report.recorded import noisy, record, record_scored
from tests.vision import models as vision_models

BROWSER, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
HOSTILE = "</script><img src=x onerror=alert(1)><b>%{y}</b>"
QUIET = ("background-networking", "component-update", "sync", "gpu", "quic", "dev-shm-usage")

pytestmark = [
    pytest.mark.skipif(not (BROWSER and DRIVER), reason="needs chromium and chromedriver"),
    pytest.mark.xdist_group("browser"),
]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    tokens = ("fine", HOSTILE)
    sample = Sample(
        HOSTILE, "".join(tokens), 1.0, (1,), (2, 3), (-1, -1), (-1, -1.5), 0, {}, tokens
    )
    for seed, size in ((0, "1"), (1, "1"), (0, HOSTILE * 4), (1, HOSTILE * 4)):
        options = noisy(seed, 0.6 + seed / 10) | {"samples": [sample], "parallelism__tp_size": size}
        record(folder / f"{len(size)}-{seed}", **options)
    write_report([folder], folder)
    return folder


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    record_long_sweep(folder)
    write_page(make_report([folder]), folder)
    return folder


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("scored"), np.random.default_rng(0)
    phases = {f"timing/{name}": 0.1 for name in ("refit", "reward", "reference", "wait", "probe")}
    for number, (lr, template, seed) in enumerate(product((1, 2), ("a", HOSTILE), range(3))):
        scores = [random.random(300) < share for share in (0.2, 0.4 * lr)]
        settings = {"train__lr": lr, "dataset__template": template, "seed": seed, "more": phases}
        record_scored(folder / f"1-{number}", *scores, right=HOSTILE, **settings)
    write_page(make_report([folder]), folder)
    return folder


@pytest.fixture(scope="module")
def driver():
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
        yield driver


@pytest.fixture
def open_page(driver):
    def open_page(folder, width=1280, *, touch=False):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": touch}
        driver.get("about:blank")
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": touch})
        driver.get_log("performance")
        driver.get((folder / "report.html").as_uri())
        WebDriverWait(driver, 20, 0.02).until(lambda _: find(driver, "figcaption"))
        return driver

    driver.set_window_size(1400, 1000)
    yield open_page
    assert driver.get_log("browser") == []


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def text_of(browser, selector):
    return find(browser, selector)[0].text


def plot_of(browser, metric, panel=0):
    plot = find(browser, f"#chart-{metric} .js-plotly-plot")[panel]
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", plot)
    return plot


def hover(browser, plot, trace, step):
    """Moves the mouse to a point of a line, and returns what the tooltip says."""
    place = """const [plot, trace, step] = arguments, {xaxis: x, yaxis: y} = plot._fullLayout;
        const line = plot.data[trace], height = line.y[line.x.indexOf(step)];
        return [x.d2p(step) - x._length / 2, y.d2p(height) - y._length / 2]"""
    offset = map(round, browser.execute_script(place, plot, trace, step))
    ActionChains(browser).move_to_element_with_offset(find(plot, ".nsewdrag")[0], *offset).perform()
    return WebDriverWait(browser, 10).until(lambda _: find(plot, ".hovertext"))[0].text


def logged(folder, run, step, metric="train/token_mult_prob_error"):
    return read_lines(folder / run / "metrics.jsonl")[step][metric]


def chosen(browser, name):
    return Select(browser.find_element(By.ID, name)).first_selected_option.text


def wait(browser, condition):
    return WebDriverWait(browser, 10, 0.05).until(lambda _: condition())


def is_in_view(browser, element):
    script = "const box = arguments[0].getBoundingClientRect(); return [box.top, box.bottom]"
    top, bottom = browser.execute_script(script, element)
    return bottom > 0 and top < 800


def steps_shown(browser, plot):
    return np.ptp(browser.execute_script("return arguments[0].layout.xaxis.range", plot))


def touch(browser, *points):
    """Puts a finger down on the first point, moves it through the others, and lifts it."""
    moves = [("Start", points[:1]), *(("Move", [each]) for each in points[1:]), ("End", [])]
    for kind, at in moves:
        event = {"type": f"touch{kind}", "touchPoints": [{"x": x, "y": y} for x, y in at]}
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", event)


def centre_of(browser, element):
    box = browser.execute_script("return arguments[0].getBoundingClientRect()", element)
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


LAYOUT_FAULTS = """
const box = (each) => each.getBoundingClientRect(), all = (s) => [...document.querySelectorAll(s)];
const faults = document.documentElement.scrollWidth > arguments[0] ? ["the page is too wide"] : [];
for (const plot of all("[data-chart] .js-plotly-plot")) {
  const [own, drawn] = [box(plot), box(plot.querySelector("svg"))];
  if (own.height !== 290 || Math.abs(drawn.width - own.width) > 2) faults.push("a chart's size");
}
const parts = all("figure, #time .key, #time .nsewdrag, .interval > *, .controls label, .sample")
  .filter((each) => each.checkVisibility()).map((each) => [each, box(each)]);
parts.forEach(([each, a], index) => parts.slice(0, index).forEach(([other, b]) => {
  const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
  const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
  if (across > 1 && down > 1) faults.push(`${each.outerHTML.slice(0, 50)} covers ${other.tagName}`);
}));
return faults;
"""


def test_an_episode_is_shown_turn_by_turn_and_its_error_is_of_sampled_tokens(open_page, tmp_path):
    tokens, mask = ("call", "()", HOSTILE, "42"), (1, 1, 0, 1)
    sample = Sample(
        "?", "", 1.0, (1,), (2, 3, 4, 5), (-1, -1, 0, -1), (-2, -2, 0, -2), 0, {}, tokens, mask
    )
    record(tmp_path / "run", **noisy(0, 0.6) | {"samples": [sample]})
    write_report([tmp_path / "run"], tmp_path)
    browser = open_page(tmp_path)
    assert [each.text for each in find(browser, "#list .turn")] == [
        "model, turn 1\ncall()",
        f"environment, not trained on\n{HOSTILE}",
        "model, turn 2\n42",
    ]
    assert f"error {math.e:.6f}" in text_of(browser, "#list .sample .hint")


def test_an_agents_contexts_are_shown_together_and_each_prompt_opens(open_page, tmp_path):
    def context(number, text, gap=0, **fields):
        agent = AgentContext(0, number, opening=f"{HOSTILE} {number}", returned=HOSTILE, **fields)
        return Sample(
            "?", "", 1.0, (1,), (2,), (-1,), (-1 - gap,), 0, {}, (text,), (1,), agent=agent
        )

    silent = Sample("?", "", None, agent=AgentContext(1, fault="never called"))
    samples = [context(0, "Plan."), context(1, "Done.", 1, fork="fresh"), silent]
    record(tmp_path / "run", **noisy(0, 0.6) | {"samples": samples})
    write_report([tmp_path / "run"], tmp_path)
    browser = open_page(tmp_path)
    find(browser, "#list summary")[1].click()
    assert [each.text.split("\n")[1:] for each in find(browser, "#list .sample")] == [
        [
            *("Context 1 of 2. Its prompt:", "Plan."),
            "Context 2 of 2, as a request began a new conversation. Its prompt:",
            *(f"{HOSTILE} 1", "Done.", f"The agent returned: {HOSTILE}"),
        ],
        ["The agent never called."],
    ]
    assert f"error {math.e:.6f}" in text_of(browser, "#list .sample .hint")


def test_a_verdict_leads_in_one_click_to_the_planted_token(open_page, long):
    browser, (run, step) = open_page(long), PLANTED
    (verdict,) = [each for each in find(browser, ".verdict") if f"at step {step}," in each.text]
    error = f"{logged(long, run, step):.6f}"
    assert error in verdict.text
    verdict.find_element(By.LINK_TEXT, "See the worst token").click()
    card = browser.find_element(By.ID, "worst")
    assert browser.execute_script("return arguments[0].getBoundingClientRect().top", card) < 400
    assert (
        f"lr=2e-06 tp_size=2 seed=1: token_mult_prob_error is {error} at step {step}" in card.text
    )
    assert 'worst token is "\\n", number 6 of 9, with a gap of -3.25 nats' in card.text
    assert "is -0.5 to the generator and -3.75 to the trainer" in card.text
    assert text_of(card, ".marked") == "↵"
    shades = [span.value_of_css_property("background-color") for span in find(card, "span")]
    alphas = [float(re.findall(r"[\d.]+", shade)[3]) for shade in shades]
    assert alphas.pop(5) == 0.6 and 0 < max(alphas) < 0.2

    Select(browser.find_element(By.ID, "run")).select_by_index(3)
    assert chosen(browser, "step") == str(step)
    assert find(browser, ".group .columns > :first-child .sample")


def test_a_spike_shows_its_true_value_and_leads_to_its_token(open_page, long):
    browser, (run, step) = open_page(long), SPIKE
    plot = plot_of(browser, "token_mult_prob_error")
    assert f"seed=2step {step}: {logged(long, run, step):.7f}," in hover(browser, plot, 2, step)
    ActionChains(browser).click().perform()
    WebDriverWait(browser, 10).until(lambda _: chosen(browser, "step") == str(step))
    assert (chosen(browser, "run"), text_of(browser, "#worst code")) == (
        "lr=1e-06 tp_size=1 seed=2",
        '" spike"',
    )
    browser.back()
    wait(browser, lambda: is_in_view(browser, plot))
    assert chosen(browser, "step") != str(step)
    assert f"step {NOT_FINITE[1]}: not finite" in hover(browser, plot, 5, NOT_FINITE[1])


def test_samples_stand_side_by_side_once_each_with_true_figures(open_page, long):
    browser = open_page(long)
    Select(browser.find_element(By.ID, "step")).select_by_visible_text("300")
    group = find(browser, ".group")[0]
    assert text_of(group, ".prompt") == "What is 300 + 0?"
    for column, run in zip(find(group, ".columns > div"), "01", strict=True):
        first, second, third = read_lines(long / run / "samples.jsonl")[-6:-3]
        gaps = np.subtract(first["logprobs"], first["trainer_logprobs"])
        assert first["completion"] == second["completion"] != third["completion"]
        assert text_of(column, ".sample .hint") == (
            f"reward 1 · error {np.exp(abs(gaps)).mean():.6f} · sampled 2 times"
        )
        shown = [each.text for each in find(column, ".completion")]
        assert shown == [first["completion"], third["completion"]]
    Select(browser.find_element(By.ID, "kind")).select_by_visible_text("held out")
    assert [each.text for each in find(browser, "#list .completion")] == ["0 at 300", "1 at 300"]


def test_seeds_are_a_named_mean_and_each_can_be_read_by_keyboard_or_hidden(open_page, long):
    browser = open_page(long)
    assert [label.text for label in find(browser, "#lines label")] == [
        "tp_size=1 (mean of 3 runs, 1 failed)",
        "tp_size=2 (mean of 3 runs)",
    ]
    assert re.fullmatch(rf"Sweep {long}, 12 runs; tiny; started 20.*", text_of(browser, "#subject"))
    assert [each.text for each in find(browser, "h2")][3:5] == ["reward/right", "reward/short"]
    ranges = "return [...document.querySelectorAll('#chart-reward .js-plotly-plot')]"
    scales = browser.execute_script(f"{ranges}.map(plot => String(plot.layout.yaxis.range))")
    assert (len(scales), len(set(scales))) == (4, 1)

    def read(*keys):
        plot_of(browser, "reward").send_keys(*keys)
        name, step, value = re.match(
            r"(.*), step (\d+): ([\d.]+)", text_of(browser, "#chart-reward output")
        ).groups()
        return name, int(step), float(value)

    values = [logged(long, run, 11, "train/reward") for run in "012"]
    mean = float(f"{np.mean(values):.6g}")
    assert read(Keys.HOME, Keys.PAGE_DOWN) == ("tp_size=1", 11, mean)
    find(browser, "#hiding summary")[0].click()
    find(browser, "#single-runs input")[0].click()
    without = "tp_size=1", 11, float(f"{np.mean(values[1:]):.6g}")
    assert read(Keys.LEFT, Keys.RIGHT) == without
    find(browser, "#each")[0].click()
    assert len(find(plot_of(browser, "reward"), ".js-line")) == 5
    assert read(Keys.DOWN) == ("lr=1e-06 tp_size=1 seed=2", 11, float(f"{values[2]:.6g}"))
    keys = {key.text: find(key, "path")[0] for key in find(browser, "#dashes .key")}
    lines = find(plot_of(browser, "reward"), ".js-line")
    dashes = [each.value_of_css_property("stroke-dasharray") for each in (*keys.values(), *lines)]
    assert list(keys) == ["seed 0", "seed 1", "seed 2"] and len(set(dashes)) == 3
    assert dashes[3:] == dashes[1:3] + dashes[:3]
    browser.refresh()
    assert len(find(plot_of(browser, "reward"), ".js-line")) == 5
    find(browser, "#each")[0].click()
    assert read(Keys.HOME, Keys.PAGE_DOWN) == without


def test_zooming_keeps_true_labels_on_the_errors_axis(open_page, long):
    browser = open_page(long)
    plot = plot_of(browser, "token_mult_prob_error")
    area = find(plot, ".nsewdrag")[0]
    ActionChains(browser).click_and_hold(area).move_by_offset(90, 22).release().perform()
    axis = "return arguments[0].layout.yaxis"
    WebDriverWait(browser, 10).until(
        lambda _: np.ptp(browser.execute_script(axis, plot)["range"]) < 2
    )
    WebDriverWait(browser, 10).until(lambda _: len(find(plot, ".ytick")) >= 3)
    zoomed = browser.execute_script(axis, plot)
    for place, label in zip(zoomed["tickvals"], zoomed["ticktext"], strict=True):
        assert math.isclose(float(label), 1 + place, rel_tol=1e-12)


def test_a_double_click_on_the_errors_line_undoes_a_zoom_and_stays_there(open_page, long):
    browser = open_page(long)
    plot = plot_of(browser, "token_mult_prob_error")
    whole = steps_shown(browser, plot)
    plot.send_keys(Keys.END, *[Keys.PAGE_UP] * 8, "+", "+")
    assert steps_shown(browser, plot) == pytest.approx(whole / 4)
    plot.send_keys("-")
    assert steps_shown(browser, plot) > whole / 3
    hover(browser, plot, 2, SPIKE[1])
    ActionChains(browser).double_click().pause(0.8).perform()
    assert steps_shown(browser, plot) == pytest.approx(whole) and is_in_view(browser, plot)
    plot.send_keys("+", "0")
    assert steps_shown(browser, plot) == pytest.approx(whole)


def test_a_phone_scrolls_over_a_chart_before_and_after_a_zoom(open_page, long):
    def assert_a_swipe_scrolls():
        x, y = centre_of(browser, plot_of(browser, "reward"))
        before = browser.execute_script("return scrollY")
        touch(browser, *((x, y - 20 * n) for n in range(10)), *[(x, y - 180)] * 9)
        wait(browser, lambda: browser.execute_script("return scrollY") > before + 99)

    browser = open_page(long, 375, touch=True)
    assert "magnifier" in text_of(browser, "body") and "double-click" not in text_of(
        browser, "body"
    )
    assert_a_swipe_scrolls()
    ActionChains(browser).pause(0.5).perform()
    plot = plot_of(browser, "reward")
    whole = steps_shown(browser, plot)
    touch(browser, centre_of(browser, find(plot, '[data-title="Zoom"]')[0]))
    wait(browser, lambda: browser.execute_script("return arguments[0].layout.dragmode", plot))
    x, y = centre_of(browser, plot)
    touch(browser, *((x + 10 * n, y + 6 * n) for n in range(8)))
    wait(browser, lambda: steps_shown(browser, plot) < whole / 2)
    assert_a_swipe_scrolls()


def test_a_tap_reads_the_errors_line_and_offers_its_token(open_page, long):
    browser = open_page(long, 375, touch=True)
    plot = plot_of(browser, "token_mult_prob_error")
    place = """const [plot, step] = arguments, {xaxis: x, yaxis: y} = plot._fullLayout;
        const line = plot.data[2], box = plot.querySelector(".nsewdrag").getBoundingClientRect();
        return [box.x + x.d2p(step), box.y + y.d2p(line.y[line.x.indexOf(step)])]"""
    touch(browser, browser.execute_script(place, plot, SPIKE[1]))
    (offer,) = wait(browser, lambda: find(browser, "#chart-token_mult_prob_error output button"))
    ActionChains(browser).pause(0.6).perform()
    assert is_in_view(browser, plot) and f"step {SPIKE[1]}" in offer.text
    browser.execute_script("arguments[0].click()", offer)
    assert text_of(browser, "#worst code") == '" spike"'
    browser.execute_script("document.querySelector('#back button').click()")
    wait(browser, lambda: is_in_view(browser, plot))


def test_the_worst_tokens_log_probabilities_never_print_alike(open_page, tmp_path):
    sample = Sample("?", "a", 1.0, (1,), (2,), (-11.5000010,), (-11.5000019,), 0, {}, ("a",))
    record(tmp_path, samples=[sample])
    write_page(make_report([tmp_path]), tmp_path)
    assert "-11.500001 to the generator and -11.5000019 to" in text_of(
        open_page(tmp_path), "#worst"
    )


def test_the_first_screen_says_which_settings_are_better_and_prompts_can_be_followed(
    open_page, scored
):
    browser = open_page(scored)
    answers, intervals = find(browser, ".answer"), find(browser, "#comparisons > .interval")
    assert "train.lr: 2 beats 1 by" in answers[0].text and HOSTILE in answers[1].text
    assert all(is_in_view(browser, each) for each in answers + intervals)
    for row in intervals:
        zero, span = (find(row, part)[0].rect["x"] for part in (".zero", ".range"))
        assert (span > zero) == ("clear" in row.get_attribute("class")) == ("lr" in row.text)
    Select(browser.find_element(By.ID, "prompts-kind")).select_by_value("newly solved")
    find(browser, "#followed summary")[0].click()
    steps = [each.text for each in find(browser, "#followed details[open] .sample")]
    assert steps == [
        "step 0 · 0% solved · reward 0\nwrong",
        f"step 12 · 100% solved · reward 1\n{HOSTILE}",
    ]
    assert find(browser, "img, b") == []


def test_users_text_stays_text_and_thinning_is_stated(open_page, hostile, tmp_path):
    browser = open_page(hostile)
    find(browser, "#legend input")[0].click()
    assert f"tp_size={HOSTILE}"[:30] in hover(browser, plot_of(browser, "reward"), 2, 6)
    Select(browser.find_element(By.ID, "step")).select_by_visible_text("3")
    assert text_of(browser, ".group .prompt") == HOSTILE
    assert [span.text for span in find(browser, ".sample span")][:2] == ["fine", HOSTILE]
    assert "among its saved samples" in text_of(browser, "#worst")
    assert find(browser, "img, b") == []
    assert "thinned" not in text_of(browser, "figcaption")
    record(tmp_path, np.linspace(0, 1, 700))
    write_page(make_report([tmp_path]), tmp_path)
    assert "thinned" in text_of(open_page(tmp_path), "figcaption")


def test_it_fits_a_phone_with_long_names_and_makes_no_request(open_page, hostile):
    browser = open_page(hostile, 375)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 375
    assert find(browser, "#runs td")[3].rect["x"] < 340  # the first score
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    ]
    assert {url for url in asked if not url.startswith(("data:", "chrome"))} == {
        browser.current_url
    }


@pytest.mark.slow
def test_a_live_page_follows_its_sweep_by_itself(open_page, tmp_path):
    record(tmp_path / "1")
    write_page(make_report([tmp_path]), tmp_path, live=True)
    browser = open_page(tmp_path)
    record(tmp_path / "2")
    write_page(make_report([tmp_path]), tmp_path)
    WebDriverWait(browser, 40).until(lambda _: "2 runs" in browser.title)


@pytest.mark.parametrize("width", [1280, 375])
def test_the_layout_holds_after_each_control_is_used(open_page, scored, width):
    browser = open_page(scored, width, touch=width < 500)
    controls = "summary:not(#followed *), #followed summary, #lines input, #each, #more"
    for control in (*find(browser, controls), *find(browser, "#single-runs input")[:2]):
        browser.execute_script("arguments[0].click()", control)
        assert browser.execute_script(LAYOUT_FAULTS, width) == []
    for menu in find(browser, "select"):
        script = "arguments[0].selectedIndex = arguments[0].length - 1"
        browser.execute_script(f"{script}; arguments[0].dispatchEvent(new Event('change'))", menu)
        assert browser.execute_script(LAYOUT_FAULTS, width) == []
    browser.execute_async_script(
        "Promise.all(plots.map(plot => Plotly.Plots.resize(plot.element))).then(arguments[0])"
    )
    browser.execute_script("document.getElementById('each').click()")
    assert browser.execute_script(LAYOUT_FAULTS, width) == []


def test_samples_are_shown_with_their_pictures(open_page, tmp_path):
    """All of the task's prompts have one text, so only pictures tell the groups apart."""
    folder = vision_models.save(tmp_path / "model", "idefics3")
    train(tmp_path / "run", *small(folder, "dataset=shapes", "train.steps=1", "eval.every=0"))
    write_page(make_report([tmp_path / "run"]), tmp_path)
    shutil.rmtree(tmp_path / "run")
    pictures = find(open_page(tmp_path), "#list .group > .pictures img")
    assert len({each.get_attribute("src") for each in pictures}) == len(pictures) > 1
    assert {each.get_property("naturalWidth") for each in pictures} == {144}
    before = pictures[0].size["height"]
    pictures[0].click()
    assert before < 144 <= pictures[0].size["height"]
