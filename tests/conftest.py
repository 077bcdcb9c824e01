import gc

import pytest
import torch
from hypothesis import settings

from rlhf.runtime.process import quiet_libraries
from tests import tiny

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
quiet_libraries()
if torch.cuda.is_available():  # some tests compare bits
    torch.use_deterministic_algorithms(True, warn_only=True)

REWARDS = """
def vowels(completions, **_):
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
    return [sum(map(text.count, "aeiouAEIOU")) + len(text) / 50 for text in texts]
"""


@pytest.fixture(autouse=True)
def _freeze():
    """Every command ends with a garbage collection, which would take half a second over the libraries' objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(family, **options)` gives the folder of a tiny model. Tests must leave it unchanged."""
    made = {}

    def get(family="llama", **options):
        key = repr((family, options))
        if key not in made:
            made[key] = tiny.save(tmp_path_factory.mktemp(family), family, **options)
        return made[key]

    return get


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    prompts = [f"Item {number}{'!' * (number % 7)}:" for number in range(80)]
    pairs = [
        {"prompt": prompt, "chosen": f" good{'.' * (at % 5)}", "rejected": f" {bad}"}
        for at, prompt in enumerate(prompts)
        for bad in ("bad", "quite awful")[: 1 + at % 2]
    ]
    (folder / "rewards.py").write_text(REWARDS)
    return {
        "prompts": tiny.write_rows(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts]),
        "pairs": tiny.write_rows(folder / "pairs.jsonl", pairs),
        "demonstrations": tiny.write_rows(
            folder / "demonstrations.jsonl", [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs]
        ),
        "reward": f"{folder / 'rewards.py'}:vowels",
    }


@pytest.fixture(scope="session")
def rl(model, files):
    """Settings for a short RL run whose replies have uneven lengths."""
    return {
        "model": model(stops=list(range(30))),
        "data": files["prompts"],
        "reward": files["reward"],
        "steps": 3,
        "prompts_per_step": 3,
        "samples_per_prompt": 3,
        "max_new_tokens": 8,
        "learning_rate": 0.01,
    }
