import os
import re
import subprocess
import sys
from collections import deque
from decimal import Decimal
from functools import partial
from string import Template

import pytest
import trl.rewards

from rlhf.rewards.fingerprint import fingerprint
from rlhf.rewards.importing import import_object


class Bonus:
    def __init__(self, size):
        self.size = size

    def __call__(self, completions):
        return [self.size] * len(completions)


def in_a_notebook(code):
    exec(code, scope := {"__name__": "__main__", "re": re})
    return scope["f"]


MAKERS = {
    "partial": lambda n: partial(round, ndigits=n),
    "closure": lambda n: lambda completions: [n],
    "default": lambda n: lambda completions, n=n: [n],
    "object": Bonus,
    "method": lambda n: Bonus(n).__call__,
    "library": lambda n: trl.rewards.get_repetition_penalty_reward(n, -1.0),
    "body": lambda n: in_a_notebook(f"f = lambda xs: [x + {n} for x in xs]"),
    "global": lambda n: in_a_notebook(f"W = dict(a={n})\nf = lambda xs: [W['a'] for x in xs]"),
    "pattern": lambda n: in_a_notebook(f"P = re.compile('{n}')\nf = lambda x: P.match(x)"),
    "class": lambda n: in_a_notebook(f"class f:\n    def step(self, text): return {n}"),
    "class attribute": lambda n: in_a_notebook(f"class f:\n    _SIZE = {n}"),
    "base class": lambda n: in_a_notebook(f"class Base:\n    def __init__(self): self.n = {n}\nclass f(Base): pass"),
    "class global": lambda n: in_a_notebook(f"N = {n}\nclass f:\n    @classmethod\n    def size(cls): return N"),
    "helper": lambda n: in_a_notebook(f"import functools\n@functools.cache\ndef g(): return {n}\nf = lambda: g()"),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_functions_that_are_made_alike_agree_and_others_differ(make):
    assert fingerprint(make(2)) == fingerprint(make(2)) != fingerprint(make(3))


def test_a_function_has_the_same_fingerprint_in_another_process():
    code = (
        "import logging, threading\nfrom rlhf.rewards.fingerprint import fingerprint\n"
        "WORDS, LOCK, LOG = set('abcdefgh'), threading.Lock(), logging.getLogger()\n"
        "print(fingerprint(lambda text: (WORDS, LOCK, LOG, text in {'x', 'y', 'z'}, logging.info)))"
    )
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, stdout=subprocess.PIPE
        )
        for seed in "12"
    ]
    first, second = (run.communicate()[0] for run in runs)
    assert first == second != b""


def test_a_file_counts_with_the_neighbours_that_it_imports_and_runs_again_once_they_change(tmp_path):
    (tmp_path / "r.py").write_text("from its_neighbour import SIZE\ndef f(): return SIZE")
    spec, seen = f"{tmp_path}/r.py:f", {}
    for size in (1, 22):
        (tmp_path / "its_neighbour.py").write_text(f"SIZE = {size}")
        seen[fingerprint(spec)] = import_object(spec)()
    assert list(seen.values()) == [1, 22]


def test_a_file_runs_once_so_its_functions_share_state_and_reach_worker_processes(tmp_path):
    (tmp_path / "r.py").write_text(
        "import multiprocessing\ncalls = []\ndef size(text): return len(text)\ndef count(): return len(calls)\n"
        "def pooled(texts):\n    calls.append(1)\n"
        "    with multiprocessing.get_context('fork').Pool(1) as pool: return pool.map(size, texts)"
    )
    pooled, count = (import_object(f"{tmp_path}/r.py:{name}") for name in ("pooled", "count"))
    assert (pooled(["a", "bc"]), count()) == ([1, 2], 1)


@pytest.mark.parametrize(
    "make", [lambda text: re.compile(text).search, Decimal, deque, Template, lambda text: {text: 1}.get]
)
def test_values_of_the_standard_library_tell_partials_apart(make):
    first, same, other = (fingerprint(partial(print, check=make(text))) for text in "112")
    assert first == same != other
