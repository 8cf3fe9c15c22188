"""Which sources of rows are read once and held."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

import dubito
from dubito.core.data import TensorData
from dubito.core.sources import as_data

X = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))


class Rows(Dataset):
    def __init__(self, jitter=0.0):
        self.jitter, self.reads = jitter, 0

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.reads += 1
        return {"input": X[row] + self.jitter * torch.randn(3), "labels": row}


def test_a_small_data_set_is_held_with_each_row_beside_its_target():
    data = as_data(DataLoader(Rows(), 16, shuffle=True, drop_last=True))
    assert isinstance(data, TensorData)
    assert torch.equal(data.whole.x["input"], X[data.whole.y])
    assert data.targets.sort().values.tolist() == list(range(100))


def test_training_does_not_read_it_again():
    rows, method = Rows(), dubito.methods.MAP(epochs=50)
    dubito.fit(torch.nn.Linear(3, 1), rows, dubito.likelihoods.Gaussian(), method)
    assert rows.reads < 300


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(Rows() + Rows(jitter=0.1), 16),
        DataLoader(Rows(), 16, sampler=RandomSampler(Rows(), replacement=True)),
        DataLoader(Rows(), 16, sampler=range(50)),
        [(X[:50, :2], X[:50, 0]), (X[50:], X[50:, 0]), (X[:5], X[:5, 0])],
    ],
    ids=["augmented", "with replacement", "own sampler", "ragged"],
)
def test_other_sources_are_read_in_each_pass(loader):
    assert not isinstance(as_data(loader), TensorData)


def test_a_wrapper_for_data_parallelism_is_left_out(tmp_path):
    network, likelihood = torch.nn.Linear(3, 1), dubito.likelihoods.Gaussian()
    wrapped = torch.nn.DataParallel(network)
    posterior = dubito.fit(wrapped, (X, X.sum(1)), likelihood, dubito.methods.MAP(epochs=2))
    assert list(posterior.sample_weights(1)) == ["weight", "bias"]
    dubito.save(posterior, tmp_path / "file")
    for home in (network, wrapped):
        again = dubito.load(tmp_path / "file", home)
        assert torch.equal(again.predict(X).mean, posterior.predict(X).mean)


def test_rows_that_only_a_worker_can_read_are_not_read_outside_one():
    class Opened(Rows):
        def __getitem__(self, row):
            return self.file[row], row

    def open_file(_):
        torch.utils.data.get_worker_info().dataset.file = X

    assert as_data(DataLoader(Opened(), 16, num_workers=1, worker_init_fn=open_file)).rows == 100
