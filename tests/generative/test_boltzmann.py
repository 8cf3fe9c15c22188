import itertools

import pytest
import torch

from dubito import UnavailableError, load, save
from dubito.generative import RBM, DeepBeliefNetwork, DeepBoltzmannMachine, partition

GENERATOR = torch.Generator().manual_seed(0)
CAUSES = torch.rand(2000, 2, generator=GENERATOR) < 0.3
X = (CAUSES.repeat_interleave(3, 1) ^ (torch.rand(2000, 6, generator=GENERATOR) < 0.05)).double()
INDEPENDENT = float(torch.distributions.Bernoulli(X.mean(0)).log_prob(X).sum(1).mean())


def states(units):
    return torch.tensor(list(itertools.product([0.0, 1.0], repeat=units)), dtype=torch.float64)


def joint(machine):
    """log p* of every state of every unit, as (visible states, other states)."""
    layers = states(sum(machine.sizes)).split(list(machine.sizes), 1)
    total = sum(layer @ bias for layer, bias in zip(layers, machine.biases, strict=True))
    for i, weight in enumerate(machine.weights):
        total = total + (layers[i] @ weight * layers[i + 1]).sum(1)
    return total.view(2 ** machine.sizes[0], -1)


def exact_probs(model):
    *lower, top = model.parts.machines
    probs = joint(top).logsumexp(1).softmax(0)
    for machine in reversed(lower):
        probs = joint(machine).softmax(0) @ probs
    return probs


@pytest.fixture(
    scope="module",
    params=[
        (RBM, {"hidden": 4}),
        (RBM, {"hidden": 7, "persistent": False, "sweeps": 2}),
        (DeepBeliefNetwork, {"hidden": (4, 3)}),
        (DeepBoltzmannMachine, {"hidden": (4, 3, 2)}),
    ],
    ids=["persistent", "plain", "belief", "deep"],
)
def model(request):
    kind, settings = request.param
    return kind(epochs=25, learning_rate=0.1, **settings).fit(X)


def test_training_finds_the_causes(model):
    assert model.log_prob(X).mean() > INDEPENDENT + 1.0  # the truth is 1.3 better


@pytest.mark.parametrize("flipped", [False, True], ids=["Gibbs sweeps", "single flips"])
def test_the_partition_function_matches_the_sum_over_all_states(model, flipped, monkeypatch):
    monkeypatch.setattr(partition.Halves, "pinned", flipped)
    exact = float(joint(model.parts.machines[-1]).logsumexp((0, 1)))
    estimate = model.log_partition(exact=False, chains=400, steps=200)
    assert 0 < estimate.standard_error < 0.05
    assert estimate.value == pytest.approx(exact, abs=4 * estimate.standard_error)
    assert model.log_partition() == (pytest.approx(exact), 0)


def test_densities_match_or_bound_enumeration(model):
    probs = exact_probs(model)
    gaps = probs.log() - model.log_prob(states(6))
    if isinstance(model, RBM):
        assert gaps.abs().max() < 1e-6
    assert probs @ gaps.abs() < 0.15


def test_samples_follow_the_model(model):
    numbers = model.sample(2000, steps=300) @ 2 ** torch.arange(5.0, -1, -1).double()
    shares, probs = numbers.long().bincount(minlength=64) / 2000, exact_probs(model)
    assert ((shares - probs).abs() < 4 * (probs / 2000).sqrt() + 0.02).all()


@pytest.mark.parametrize("kind", [DeepBeliefNetwork, DeepBoltzmannMachine])
def test_fine_tuning_classifies_and_leaves_the_density_alone(kind):
    y = 2 * CAUSES[:, 0] + CAUSES[:, 1]
    settings = {"epochs": 5, "learning_rate": 0.05, "tuning_epochs": 15}
    tuned = kind(**settings).fit(X, y.masked_fill(torch.arange(2000) >= 1000, -100))
    assert (tuned.predict(X) == y)[1000:].double().mean() > 0.95
    plain = kind(**settings).fit(X)
    assert torch.equal(tuned.log_prob(X[:5]), plain.log_prob(X[:5]))
    assert torch.equal(tuned.transform(X[:5]), plain.transform(X[:5]))
    with pytest.raises(UnavailableError, match="without labels"):
        plain.predict(X)
    density = plain.log_prob(X[:5])
    plain.fine_tune(torch.utils.data.TensorDataset(X[:1000], y[:1000]))
    assert torch.equal(plain.predict_proba(X), tuned.predict_proba(X))
    assert torch.equal(plain.log_prob(X[:5]), density)


def test_annealing_weighs_modes_that_gibbs_sweeps_cannot_leave():
    generator = torch.Generator().manual_seed(1)
    causes = torch.rand(1000, 6, generator=generator) < 0.3
    x = causes.repeat_interleave(40, 1) ^ (torch.rand(1000, 240, generator=generator) < 0.02)
    model = RBM(hidden=10, epochs=30).fit(x)
    estimate = model.log_partition(exact=False, chains=100)
    assert estimate.standard_error < 0.1
    assert estimate.value == pytest.approx(model.log_partition().value, abs=0.2)


def test_a_saved_model_keeps_its_estimate(model, tmp_path):
    model.log_partition(exact=False, steps=3)
    save(model, tmp_path / "model")
    assert torch.equal(load(tmp_path / "model").log_prob(X[:5]), model.log_prob(X[:5]))
    model.log_partition()


def test_pretraining_alone_gives_a_deep_machine_that_knows_the_causes(monkeypatch):
    train = DeepBoltzmannMachine._contrast

    def only_restricted(self, contrast, *arguments, **options):
        if len(contrast.weights) == 1:
            train(self, contrast, *arguments, **options)

    monkeypatch.setattr(DeepBoltzmannMachine, "_contrast", only_restricted)
    model = DeepBoltzmannMachine(hidden=(4, 3), epochs=30, learning_rate=0.1).fit(X)
    assert model.log_prob(X).mean() > INDEPENDENT + 0.9
    assert model.transform(X).std(0).max() > 0.05


def test_bad_input():
    with pytest.raises(ValueError, match=r"Found 3 in row \d+, column \d.*from 0 to 1"):
        RBM().fit(3 * X)
    with pytest.raises(ValueError, match="2000 rows of data but 3 of labels"):
        RBM().fit(X, [0, 1, 1])
    with pytest.raises(ValueError, match=r"label 0\.5"):
        RBM().fit(X, X[:, 0] / 2)
    with pytest.raises(ValueError, match="two or more"):
        RBM().fit(X, torch.zeros(2000))
    with pytest.raises(ValueError, match="hidden must be"):
        RBM(hidden=(3, 3))
    model = RBM(hidden=30, epochs=1).fit(X.repeat(1, 5) / 2)
    with pytest.raises(ValueError, match="only 0 and 1"):
        model.log_prob(X.repeat(1, 5) / 2)
    with pytest.raises(ValueError, match=r"2\^30 states"):
        model.log_partition(exact=True)


@pytest.mark.parametrize(
    "kind",
    [
        RBM,
        *(
            pytest.param(k, marks=pytest.mark.slow)
            for k in (DeepBeliefNetwork, DeepBoltzmannMachine)
        ),
    ],
)
def test_clusters_that_chains_cannot_leave_keep_their_shares(kind, tmp_path):
    generator, shares = torch.Generator().manual_seed(0), torch.tensor([0.7, 0.2, 0.1])
    centers = torch.rand(3, 40, generator=generator) < 0.5
    x = centers[shares.multinomial(1500, True, generator=generator)]
    x = x ^ (torch.rand(x.shape, generator=generator) < 0.05)
    flips = torch.distributions.Bernoulli(0.05).log_prob((x[1000:, None] ^ centers).float())
    truth = (flips.sum(2) + shares.log()).logsumexp(1).mean()
    model = kind(hidden=12).fit(x[:1000])
    assert float(model.log_prob(x[1000:]).mean()) == pytest.approx(float(truth), abs=0.7)
    samples = model.sample(1000, steps=20)
    nearest = (samples.bool()[:, None] ^ centers).sum(2).argmin(1)
    torch.testing.assert_close(nearest.bincount(minlength=3) / 1000, shares, atol=0.1, rtol=0)
    save(model, tmp_path / "model")
    assert torch.equal(load(tmp_path / "model").sample(1000, steps=20), samples)
    model.epochs = 2
    assert model.fit(X).sample(2, steps=2).shape == (2, 6)
