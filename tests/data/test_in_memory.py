import json
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pytest

from rlhf.data import InMemory, load
from rlhf.errors import UserError

ROWS = [
    {"prompt": "Code?", "chosen": "007", "rejected": "None", "margin": 0.5, "level": 1, "tests": [[1, 2], [3]]},
    {"prompt": "Sky?", "chosen": "Blue", "rejected": "Red", "margin": None, "level": 2, "tests": []},
    {"prompt": "Sea?", "chosen": None, "rejected": "Dry", "margin": 1.5, "level": 3, "tests": [[4]]},
]
FORMS = {
    "list": list,
    "records of a frame": lambda rows: pd.DataFrame(rows).to_dict("records"),
    "numpy values": lambda rows: [row | {"level": np.int64(row["level"])} for row in rows],
    "frame": pd.DataFrame,
    "nullable frame": lambda rows: pd.DataFrame(rows).convert_dtypes(),
    "indexed frame": lambda rows: pd.DataFrame(rows).set_index("prompt"),
    "frame from Arrow": lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
    "dataset": datasets.Dataset.from_list,
    "numpy dataset": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "selected rows": lambda rows: datasets.Dataset.from_list(rows[::-1]).select([2, 1, 0]),
    "splits": lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "wrapped": lambda rows: [InMemory(rows[:1]), pd.DataFrame(rows[1:])],
}


@pytest.mark.parametrize("form", FORMS)
def test_an_object_reads_as_the_file_of_its_rows(load_rows, form):
    data, expected = load(FORMS[form](ROWS)), load_rows(*ROWS)
    assert (data.examples, data.dropped, data.passed_on) == (expected.examples, {"empty answer": 1}, ("level", "tests"))
    assert data.fingerprint == expected.fingerprint


@pytest.mark.parametrize("form", ["list", "frame", "frame from Arrow", "dataset"])
def test_tools_gain_no_keys_of_other_rows(load_rows, chat, form):
    rows = [{"messages": chat("Go", "Gone"), "tools": [{"name": "f", "parameters": {key: "x"}}]} for key in "ab"]
    assert load(FORMS[form](rows)).examples == load_rows(*rows).examples


def test_a_dataset_keeps_its_class_names_its_transform_and_its_splits():
    rows = datasets.Dataset.from_list([{"prompt": "Sky?", "completion": a, "label": n} for n, a in enumerate("xy")])
    rows = rows.cast_column("label", datasets.ClassLabel(names=["good", "bad"]))
    upper = rows.with_transform(lambda batch: batch | {"completion": list(map(str.upper, batch["completion"]))})
    data = load(datasets.DatasetDict(train=rows, test=upper), split="test")
    assert ([demo.reply for demo in data.demonstrations()], data.unused) == (["X"], ("the split train",))
    assert [demo.reply for demo in load(rows).demonstrations()] == ["x"]


def test_objects_stand_beside_names(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "one"}))
    data = load([tmp_path / "a.jsonl", InMemory([{"prompt": "two"}])])
    assert [prompt.content for prompt in data.prompts()] == ["one", "two"]
    assert data.source.endswith("a.jsonl, <list of 1 row>")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [*ROWS * 500, "text " * 999], r"<list of 1,501 rows>, row 1501: expected an object"),
        (lambda: pd.DataFrame([*ROWS, ROWS[0] | {"margin": "big"}]), r"<DataFrame of 4 rows>, row 4, field 'margin'"),
        (lambda: pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), "two columns are named 'prompt'"),
        (lambda: pd.DataFrame(), "has no rows"),
        (lambda: {"prompt": ["Sky?"] * 999}, "of the type dict"),
        (lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "IterableDataset, which may have no end"),
    ],
)
def test_an_error_is_short_and_says_where(make, message):
    with pytest.raises(UserError, match=message) as error:
        load(make())
    assert len(str(error.value)) < 200


def test_a_list_is_read_without_importing_a_library_of_tables():
    code = "import sys, rlhf.data; rlhf.data.load([{'prompt': 'a', 'n': 1}]); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pandas", "datasets", "pyarrow", "torch", "transformers"} & set(imported)
