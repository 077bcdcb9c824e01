import io
import json
import math
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib
import pytest
from rich.console import Console

from rlhf.errors import UserError
from rlhf.evaluation import ScoredPair, assess_reward_model, compare
from rlhf.evaluation.curves import CURVES

AWKWARD = '</p><script>alert(1)</script><img src=x onerror="alert(1)">{{ 7*7 }} $\\frac{$ [/bold] &lt;'
CONTROL = "\x1b[2J\x9b\x07\u202e\ud800"
SPELLED_OUT = r"\x1b[2J\x9b\x07\u202e\ud800"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def printed(report):
    console = Console(file=io.StringIO(), width=400, color_system=None)
    console.print(report)
    return console.file.getvalue()


def edited(candidate, change):
    return replace(candidate, samples=[[replace(s, **change(s)) for s in group] for group in candidate.samples])


def written(report, folder):
    report.write(folder)
    return json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)


@pytest.fixture(params=["evaluation", "reward model"])
def report_holding(request, model):
    """Builds a report with the same text in every place that a user or a model can fill."""

    def build(text):
        if request.param == "reward model":
            return assess_reward_model([ScoredPair(0, text, text, text, 0.0, 1.0, 3, 4)], {text: text})
        fill = {"text": text, "components": {text: 1.0, "other": 0.5}}
        before, after = (edited(model(seed, name=text, prompts=4), lambda _: fill) for seed in (1, 2))
        return compare([text] * 4, before, [after], {text: text})

    return build


def test_markup_and_control_codes_stay_text_on_the_page(report_holding, tmp_path):
    report_holding("harmless").write(tmp_path / "plain")
    figures = written(report_holding(AWKWARD + CONTROL), tmp_path / "awkward")
    plain, awkward = Page(tmp_path / "plain"), Page(tmp_path / "awkward")
    assert (awkward.tags, awkward.attributes) == (plain.tags, plain.attributes)
    assert awkward.text.count(AWKWARD + SPELLED_OUT) == plain.text.count("harmless") >= 5
    assert figures["notes"] == {AWKWARD + CONTROL: AWKWARD + CONTROL}


def test_markup_and_control_codes_stay_text_in_the_terminal(model, report):
    summary = printed(report(model(1), model(2, name=AWKWARD + CONTROL)))
    assert summary.count(AWKWARD + SPELLED_OUT) == 2
    assert "\x1b" not in summary


def test_the_page_runs_nothing_and_fetches_nothing(report_holding, tmp_path):
    report_holding("harmless").write(tmp_path)
    page = Page(tmp_path)
    assert "svg" in page.tags
    assert not {"script", "link", "img", "image", "iframe", "object"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert "url(" not in page.text and "@import" not in page.text


def test_a_huge_reply_is_abridged_on_the_page(report_holding, tmp_path):
    report_holding("start " + "x" * 5000 + " end").write(tmp_path)
    assert "1,010 characters left out" in Page(tmp_path).text


def test_the_json_leads_with_the_first_model_and_lists_them_all(model, report, tmp_path):
    found = report(model(1, name="sft"), model(2, name="ppo", quality=1), model(3, name="dpo", quality=-1))
    figures = written(found, tmp_path / "new" / "folder")
    assert figures == found.to_json()
    assert (figures["format"], figures["verdict"], figures["reference"]["name"]) == (1, "better", "sft")
    assert [(each["name"], each["worse"]) for each in figures["models"]] == [("ppo", False), ("dpo", True)]
    assert figures["win_rate"] == figures["models"][0]["win_rate"]
    assert figures["kl"]["value"] == pytest.approx(2, abs=0.2)
    assert figures["reference"]["kl"] == {"value": 0, "low": 0, "high": 0}
    assert "dpo: worse than the reference" in printed(found)


def test_the_judge_decides_the_win_rate_when_there_is_one(model, report):
    contrary = {"judge": lambda quality, words: -quality}
    figures = report(model(1, **contrary), model(2, quality=1, **contrary)).to_json()
    assert figures["win_rate_by"] == "judge"
    assert figures["win_rate"]["high"] < 0.5 < figures["reward_win_rate"]["low"]


def test_pass_at_k_is_given_for_each_score_that_only_passes_or_fails(model, report):
    def parts(sample):
        return {"components": {"format": float(sample.reward > 0), "style": sample.reward}}

    figures = report(edited(model(1), parts), edited(model(2), parts)).to_json()
    assert list(figures["pass_at_k"]) == ["format"]
    assert figures["pass_at_k"]["format"]["1"] == figures["components"]["format"]


def test_examples_hold_the_largest_gain_and_loss(model, report):
    reference = model(1, judge=None)
    samples = list(reference.samples)
    for row, change in (7, 5), (8, 1), (9, -3):
        samples[row] = [replace(sample, reward=sample.reward + change) for sample in samples[row]]
    examples = report(reference, replace(reference, samples=samples)).to_json()["models"][0]["examples"]
    assert [each["prompt"] for each in examples["gains"]] == ["prompt 7", "prompt 8"]
    assert [(each["prompt"], round(each["gain"])) for each in examples["losses"]] == [("prompt 9", -3)]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("shape", "fill"),
    [
        ({"prompts": 1, "k": 1}, {}),
        ({"prompts": 2, "k": 1, "judge": None, "perplexity": None}, {}),
        ({"fluency": math.nan, "perplexity": math.inf}, {"text": "", "tokens": 0}),
        ({}, {"reward": math.nan, "judge": math.nan}),
        ({}, {"reward": -math.inf, "judge": None, "kl": math.inf}),
        ({}, {"reward": 0.35, "judge": 0.0, "tokens": 24}),
    ],
)
def test_degenerate_samples_still_give_a_report_without_nan(model, report, tmp_path, shape, fill):
    found = report(*(edited(model(seed, **shape), lambda _: fill) for seed in (1, 2)))
    assert written(found, tmp_path)["verdict"] == "not shown to be better"
    assert "nan" not in (Page(tmp_path).text + printed(found)).replace("%", " ").split()


def test_each_logged_metric_that_moves_gets_a_curve_and_its_advice(model, report, tmp_path):
    history = [
        {
            "step": step,
            "loss": 1 / step,
            "entropy": None,
            "kl_coef": 0.05,
            "kl": math.nan if step == 3 else step,
        }
        for step in range(1, 6)
    ]
    report(model(1), model(2, history=history), model(3)).write(tmp_path)
    assert {key for key, (_, advice) in CURVES.items() if advice in Page(tmp_path).text} == {"loss", "kl"}


def test_the_page_does_not_depend_on_the_users_matplotlib_settings(model, report, tmp_path):
    found = report(model(1), model(2))
    found.write(tmp_path / "a")
    with matplotlib.rc_context({"axes.formatter.use_mathtext": True, "lines.markeredgewidth": 5}):
        found.write(tmp_path / "b")
    assert (tmp_path / "a/report.html").read_bytes() == (tmp_path / "b/report.html").read_bytes()


def test_samples_that_do_not_match_the_prompts_are_refused(model):
    with pytest.raises(ValueError, match="short needs"):
        compare(["a", "b"], model(1, prompts=2), [model(2, name="short", prompts=1)], {})
    with pytest.raises(UserError, match="at least one prompt"):
        compare([], model(1, prompts=0), [model(2, prompts=0)], {})


def test_the_report_shows_whether_a_gain_comes_with_a_tool(model, report, tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "name": "add", "content": AWKWARD}]

    def calling(candidate, successes):
        """Of a prompt's four episodes, the first few succeed. The last one times out, and the rest fail."""

        def episode(sample, number):
            counts = {"turns": 2, "tool_calls": 1, "tool_errors": int(successes <= number < 3)}
            counts["tool_timeouts"] = int(number == 3)
            return replace(sample, reward=0.9 if number < successes else 0.1, messages=messages, counts=counts)

        return replace(candidate, samples=[[*map(episode, group, range(4))] for group in candidate.samples])

    found = report(calling(model(1), 1), calling(model(2), 3))
    figures = written(found, tmp_path)
    same = {"turns": 2, "tool_calls": 1, "tool_timeouts": 0.25, "reward_with_tool": 0.9, "reward_without_tool": 0.1}
    for side, errors, used in (figures["reference"], 0.5, 0.25), (figures, 0, 0.75):
        means = {name: estimate["value"] for name, estimate in side["episodes"].items()}
        assert means == pytest.approx(same | {"tool_errors": errors, "with_tool": used})
    page = Page(tmp_path)
    assert all(words in page.text for words in ("Reward without", "Time-outs", "calls add", '{"a": 2}', AWKWARD))
    assert "75% of its episodes, and in 25% of the reference's. Its reward is 0.90 with one and 0.10" in printed(found)
    assert "script" not in page.tags and "Reward with a tool" in printed(found)


def test_single_turns_get_no_rows_about_tools(model, report):
    assert not any(word in printed(report(model(1), model(2))) for word in ("with a tool", "Turns"))
