"""One job of two real processes, on Gloo over loopback. At its end one of them is killed."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dubito
from dubito.core.team import Team
from tests.core import team_script as script

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "saved").mkdir()
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(
        [*command, "-m", script.__name__, folder],
        env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (folder / "1.pt").exists(), ended.stderr
    results = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    return SimpleNamespace(folder=folder, ended=ended, first=results[0], second=results[1])


@pytest.mark.parametrize("name", script.METHODS)
def test_two_processes_give_what_one_does(job, name):
    assert torch.equal(job.first[name], job.second[name])
    # Batch norm sees half of each batch, and rows get other noise. Elsewhere sums change order.
    tolerance = {"batch norm": 0.3, "last layer": 0.1, "dropout": 0.2, "local": 0.1}.get(name, 2e-3)
    expected = script.summary(script.fit(name))
    torch.testing.assert_close(job.first[name], expected, atol=tolerance, rtol=tolerance)


def test_one_file_is_written(job):
    (path,) = (job.folder / "saved").iterdir()
    loaded = dubito.load(path, script.network(nn.Tanh))
    torch.testing.assert_close(script.summary(loaded), job.first["chains"])


def test_a_job_resumes(job):
    for results in (job.first, job.second):
        for name in ("one chain", "last layer"):
            assert torch.equal(results[f"{name}, resumed"], results[name])


def test_each_process_differentiates_half_of_a_batch(job):
    assert job.first["rows"] == dict.fromkeys(script.BY_ROWS, 8)


def test_the_shared_gradient_is_that_of_distributed_data_parallel(job):
    torch.testing.assert_close(*job.second["gradients"])


def test_one_process_can_fit_alone(job):
    torch.testing.assert_close(job.first["alone"], job.first["members"], atol=1e-4, rtol=1e-4)


def test_errors_reach_every_process(job):
    for results in (job.first, job.second):
        assert "The data is 31 rows" in results["other rows"]
        assert "no luck" in results["failure"]


def test_a_worker_that_dies_ends_the_job(job):
    assert job.ended.returncode != 0
    assert "SIGKILL" in job.ended.stderr
    assert (job.folder / "survivor.txt").read_text()  # the other process got an error of its own


def test_a_network_may_come_wrapped_for_data_parallelism(job):
    assert torch.equal(job.second["wrapped"], job.second["training"])


@pytest.mark.parametrize("count", [1, 2, 7, 9])
def test_parts_cover_everything_in_order(count):
    parts = [Team(rank, 3).part(count) for rank in range(3)]
    assert [k for part in parts for k in part] == list(range(count))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
