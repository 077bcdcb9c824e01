"""What `rlhf report` concludes about one run."""

import math
from dataclasses import dataclass

from rlhf.evaluation.course import Course
from rlhf.evaluation.history import FEWEST_STEPS
from rlhf.evaluation.run_log import RunLog
from rlhf.evaluation.symptoms import RL_CHECKS, SUPERVISED_CHECKS, Symptom


@dataclass(frozen=True)
class Diagnosis:
    headline: str
    tone: str
    summary: str
    symptoms: list[Symptom]

    @property
    def problems(self) -> list[str]:
        return [symptom.check for symptom in self.symptoms if symptom.is_problem]


def diagnose(run: RunLog) -> Diagnosis:
    course = Course(run)
    checks = RL_CHECKS if course.is_rl else SUPERVISED_CHECKS
    symptoms = sorted((each for check in checks for each in check(course)), key=lambda each: not each.is_problem)
    has_problem = any(each.is_problem for each in symptoms)
    summary = f"The {course.objective} went {course.between(course.gain)}"
    summary += ", which is within its noise." if course.is_within_noise else "."
    if math.isfinite(accuracy := course.accuracy.after):
        summary = f"In the later half of its steps it ranked {accuracy:.0%} of the pairs rightly. {summary}"
    if course.learns:
        headline, tone = ("learning, with problems", "unsure") if has_problem else ("learning", "good")
    elif math.isnan(course.gain.size):
        summary = f"A trend takes {FEWEST_STEPS} steps with a {course.objective}, and there are {len(course.values)}."
        headline, tone = ("has problems", "bad") if has_problem else ("too early to tell", "unsure")
    else:
        headline, tone = ("not learning", "bad") if has_problem else ("no clear gain", "unsure")
    if course.is_rl and course.is_stuck and not has_problem:
        advice = "Read the completions: does the reward rank them as you would? Raise --prompts-per-step or --steps."
        symptoms.append(Symptom("no_cause", "None of the usual causes shows in the metrics.", advice, False))
    return Diagnosis(headline, tone, summary, symptoms)
