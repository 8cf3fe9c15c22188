import torch
from torch import nn

import dubito
from dubito import likelihoods, methods
from tests.zoo import specimen


def test_updating_a_head_does_not_run_its_backbone_at_every_step():
    seen = []
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))
    network[0].register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    case, method = specimen("mlp"), methods.Laplace("diagonal", start=methods.MAP(epochs=20))
    first = dubito.fit(network, case.train, likelihoods.Gaussian(), method, uncertain="last_layer")
    seen.clear()
    second = first.update(case.test, epochs=50)
    x = case.test[0]
    assert 0 < sum(seen) < 5 * len(x)
    assert second.predict(x).epistemic.mean() < first.predict(x).epistemic.mean()
