import pytest


@pytest.fixture(scope="session")
def jobs(model, files, rl):
    """Settings for a short run of each training command."""
    supervised = {"model": model(), "steps": 3, "batch_size": 5, "learning_rate": 0.01}
    return {
        "sft": supervised | {"data": files["demonstrations"]},
        "reward": supervised | {"data": files["pairs"]},
        "dpo": supervised | {"data": files["pairs"]},
        "ppo": rl,
        "grpo": rl,
    }


@pytest.fixture
def chain(rl, files, tmp_path):
    """Settings for a short `rlhf.run` with only RL and its report."""
    section = {name: rl[name] for name in ("data", "reward", "steps", "prompts_per_step", "learning_rate")}
    return {
        "model": rl["model"],
        "max_new_tokens": 6,
        "rl": section,
        "eval": {"max_prompts": 4},
        "out": tmp_path / "run",
    }


@pytest.fixture
def scoring(rl):
    """Settings for a short `rlhf.evaluate`, of the starting model unless another is named."""
    shared = {name: rl[name] for name in ("model", "reward", "data", "max_new_tokens")}
    return shared | {"reference": rl["model"], "max_prompts": 4}
