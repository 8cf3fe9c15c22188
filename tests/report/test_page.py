import base64
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from dubito import Predictive, calibration
from dubito.report import render
from dubito.report.findings import examine
from dubito.report.weak_spots import weak_spots

HOSTILE = "<script>document.title='x'</script>"


def numbers(rows, signal=3.0, stated=1.0, seed=0):
    rng = np.random.default_rng(seed)
    mean, town = signal * rng.normal(size=rows), rng.choice(["Ayr", "Ely", HOSTILE], rows)
    std = np.where(town == HOSTILE, 2.0, 0.7)
    columns = {"<b>town</b>": town, "noise": rng.normal(size=rows)}
    return Predictive.from_gaussian(mean, stated * std), rng.normal(mean, std), columns


def labels(rows, signal=2.0, stated=1.0, seed=0):
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 90, rows)
    logits = rng.normal(size=(rows, 3)) * np.where(age > 75, 0.3, 2)[:, None]
    y = (signal * logits + rng.gumbel(size=(rows, 3))).argmax(1)
    return Predictive.from_logits(2 * logits / stated), y, {"age": age}


@pytest.mark.parametrize("task", [numbers, labels])
@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        ({"rows": 1500}, "honest"),
        ({"rows": 1500, "stated": 0.3}, "overconfident"),
        ({"rows": 1500, "stated": 3.0}, "cautious"),
        ({"rows": 1500, "signal": 0.0}, "useless"),
        ({"rows": 12}, "unknown"),
    ],
)
def test_verdicts(task, settings, verdict):
    p, y, _ = task(**settings)
    assert examine(p, p.targets(y), 0.9).verdict == verdict


def test_a_planted_weak_spot_is_found_and_luck_is_not():
    rng = np.random.default_rng(0)
    days = np.datetime64("2020-01-01") + np.arange(500)
    errors, inside = rng.exponential(size=500), np.ones(500, bool)
    noise = {k: rng.normal(size=500) for k in range(40)}
    assert weak_spots(noise, errors, inside, 0.9) == []
    gaps = np.where(np.arange(500) > 400, None, rng.normal(size=500).astype(str))
    errors[401:] *= 5
    spots = weak_spots(noise | {"day": days, "gaps": gaps}, errors, inside, 0.9)
    assert {s.column: s.group for s in spots} == {"day": "is over 2021-02-04", "gaps": "is empty"}


def test_users_text_stays_text_in_the_page_and_its_pictures():
    p, y, columns = numbers(300)
    name = "$\\nope{<i>$ 价格 {{ 1 }}"
    page = render(p, y, target_name=name, columns=columns)
    assert not re.search("<script|<i>|<b>town", page)
    assert "&lt;script&gt;" in page
    assert not re.search(r"(src|href)=\"(?!data:)", page)
    picture = base64.b64decode(re.search(r'base64,([^"]+)', page)[1])
    assert f"True {name}" in ElementTree.fromstring(picture).itertext()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("task", [numbers, labels])
def test_one_row_and_an_unbounded_rule_still_give_a_page(task):
    p, y, columns = task(1)
    page = render(calibration.fit(p, y)(p), y, target_name="t", columns=columns)
    assert "Too few rows to tell" in page
    assert not re.search(r"\b(nan|inf)\b", re.sub(r'base64,[^"]+', "", page))


def test_several_targets_get_the_parts_that_each_would_get_alone():
    (good, y, columns), (bad, other, _) = numbers(300), numbers(300, stated=0.3, seed=1)
    both = Predictive.from_gaussian(np.c_[good.mean, bad.mean], np.c_[good.std, bad.std])
    page = render(both, np.c_[y, other], target_name=["a", HOSTILE], columns=columns)
    for p, truth, name in (good, y, "a"), (bad, other, HOSTILE):
        alone = render(p, truth, target_name=name, columns=columns)
        for paragraph in re.findall("<h2>.*?</h2>|<p>.*?</p>|<td.*?</td>", alone, re.DOTALL):
            assert paragraph in page
    assert "<script" not in page
    with pytest.raises(ValueError, match="a name for each target"):
        render(both, np.c_[y, other], target_name="a")


def test_mismatches_are_named():
    p, y, _ = labels(40)
    with pytest.raises(ValueError, match="2 class names for 3"):
        render(p, y, target_name="t", class_names=["a", "b"])
    with pytest.raises(ValueError, match="40 predictions"):
        render(p, y, target_name="t", columns={"a": [1]})


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(tmp_path):
    p, y, columns = numbers(300)
    page = render(p, y, target_name=HOSTILE + "w" * 200, columns=columns)
    # The page's policy forbids scripts, so it is lifted for the probe and for any injected one.
    page = re.sub("<meta http-equiv.*", "", page) + (
        "<script>onload = () => document.body.textContent = 'seen:' + [document.scripts.length,"
        "[...document.images].filter(i => i.naturalWidth).length,"
        "document.documentElement.scrollWidth <= innerWidth, document.title.slice(0, 10)]</script>"
    )
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    options += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=500,900"]
    command = ["chromium", *options, (tmp_path / "page.html").as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "seen:1,3,true,Predicting" in result.stdout
