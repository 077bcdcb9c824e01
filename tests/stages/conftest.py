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
