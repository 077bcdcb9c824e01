import pytest

from rlhf.models import Policy
from tests import tiny


@pytest.mark.parametrize("family", [family for family in tiny.FAST if family != "opt"])  # OPT has no MLP module
def test_the_last_mlp_gives_only_the_states_that_are_read(model, family):
    policy, filled = Policy.load(model(family), tiny.compute()), []
    for name, module in policy.model.named_modules():
        if name.endswith(".mlp"):
            module.register_forward_hook(lambda _, __, states: filled.append(int(states.any(-1).sum())))
    policy.backbone.hidden([(5, 6, 7, 8), (5, 6, 9)], [[1, 3], [1]])
    assert filled == [5, 2]
