import itertools

import pytest
import torch

from dubito.generative import SPEN
from dubito.generative.label_energy import LabelEnergy
from dubito.nn import MLP

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(2000, 2, generator=GENERATOR)
Y = torch.cat([X > 0, X.prod(1, keepdim=True) > 0], 1)


def test_inference_ends_where_the_energy_is_flat_and_lower():
    energy = LabelEnergy(5, 4, seed=0).double()
    energy.heights.data = 3 * torch.randn(4, generator=GENERATOR).double()
    logits = torch.randn(20, 5, generator=GENERATOR).double()
    y = energy.minimize(logits, 100).sigmoid().detach().requires_grad_()
    assert torch.autograd.grad(energy(logits, y).sum(), y)[0].abs().max() < 1e-6
    assert (energy(logits, y) < energy(logits, logits.sigmoid())).all()


def test_samples_and_the_relaxed_energy_match_enumeration():
    generator, energy = torch.Generator().manual_seed(0), LabelEnergy(4, 3, seed=0)
    energy.requires_grad_(False).heights.copy_(torch.tensor([3.0, -2.0, 4.0]))
    energy.measure.weight.mul_(3)
    logits = torch.randn(1, 4, generator=generator)
    sets = torch.tensor(list(itertools.product([0.0, 1.0], repeat=4)))
    energies = (
        torch.nn.functional.softplus(energy.measure(sets)) @ energy.heights - sets @ logits[0]
    )
    torch.testing.assert_close(energy(logits, sets), energies)
    mean = energy(logits, torch.full((1, 4), 0.5)) + 4 * torch.tensor(2.0).log()
    assert float(mean) == pytest.approx(float(energies.mean()), abs=0.1)
    drawn = energy.sample(logits.expand(5000, 4), logits.expand(5000, 4), 20, generator)
    shares = (drawn @ torch.tensor([8.0, 4, 2, 1])).long().bincount(minlength=16) / 5000
    probs = (-energies).softmax(0)
    assert ((shares - probs).abs() < 4 * (probs / 5000).sqrt() + 1e-3).all()


def test_the_energy_learns_a_rule_that_a_linear_network_cannot():
    from sklearn.metrics import f1_score

    model = SPEN(network=MLP([2, 3]), epochs=30, learning_rate=0.1)
    model.fit(X[:1500], Y[:1500])
    x, y = X[1500:], Y[1500:]
    assert model.f1(x, y) > model.f1(x, y, structured=False) + 0.05
    assert model.f1(x, y) == pytest.approx(f1_score(y, model.predict(x), average="samples"))
    drawn = model.sample(4, x=x)
    assert drawn.shape == (4, 500, 3)
    assert ((drawn[..., 0] == drawn[..., 1]) == drawn[..., 2]).float().mean() > 0.7
    shares = model.sample(2000).float().mean(0)  # from 512 rows' logits, against 500 others'
    torch.testing.assert_close(shares, drawn.float().mean((0, 1)), atol=0.12, rtol=0)


def test_labels_are_bits():
    with pytest.raises(ValueError, match=r"Found 2 .* 0 and 1 for each label"):
        SPEN().fit(X, 2 * Y)
    with pytest.raises(ValueError, match=r"5 rows\. Give 10"):
        SPEN().fit(X[:5], Y[:5])
    with pytest.raises(ValueError, match=r"shape \(20, 2\). Give \(20, 3\)"):
        SPEN(epochs=1).fit(X[:20], Y[:20]).f1(X[:20], Y[:20, :2])


def test_new_rows_may_leave_the_range_of_those_fitted():
    model = SPEN(epochs=1).fit(X[:20].sigmoid(), Y[:20])
    assert model.predict([[1.2, -0.1]]).shape == (1, 3)
