"""The optimizer's settings while one step stands for several of the script's."""

import pytest
import torch

from rigd.runtime.sync.rates import Rates

GAIN = 4


def train(kind, options, gradients, gain):
    """Returns the optimizer and its one weight after a step for each gradient."""
    weight, rates = torch.zeros(1, requires_grad=True), Rates()
    optimizer, rates.gain = kind([weight], lr=0.01, **options), gain
    own = dict(optimizer.param_groups[0])
    optimizer.register_step_pre_hook(lambda stepping, *_: rates.before_step(stepping))
    optimizer.register_step_post_hook(lambda stepping, *_: rates.after_step(stepping))
    for gradient in gradients:
        weight.grad = torch.tensor([gradient])
        optimizer.step()
        assert optimizer.param_groups[0] == own
    return optimizer.state[weight], weight.item()


def gradients(repeats):
    return [value for value in [0.0] + [1.0] * 60 + [-2.0] * 3 for _ in range(repeats)]


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": True}, {"dampening": 0.5}, {"foreach": True}, {"fused": True}], ids=str
)
def test_sgd_keeps_the_scripts_momentum_and_distance_on_the_same_samples(options):
    options = {"momentum": 0.9, **options}
    own, own_weight = train(torch.optim.SGD, options, gradients(GAIN), 1)
    merged, weight = train(torch.optim.SGD, options, gradients(1), GAIN)
    assert merged["momentum_buffer"].item() == pytest.approx(own["momentum_buffer"].item(), rel=1e-4)
    assert weight == pytest.approx(own_weight, rel=0.03)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_adams_averages_span_the_same_samples(kind, options):
    own, merged = train(kind, options, gradients(GAIN), 1)[0], train(kind, options, gradients(1), GAIN)[0]
    for average in ("exp_avg", "exp_avg_sq"):
        assert merged[average].item() == pytest.approx(own[average].item(), rel=1e-4)


def test_another_optimizer_gets_only_a_higher_learning_rate():
    own, merged = (train(torch.optim.RMSprop, {"momentum": 0.9}, gradients(1), gain) for gain in (1, GAIN))
    assert merged[1] == pytest.approx(own[1] * GAIN**0.5, rel=1e-4)
