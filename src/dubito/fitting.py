"""`dubito.fit`: from what the user has to a model, and from there to a posterior."""

import os
from typing import Any

import torch
from torch import nn

from dubito.core.checkpoints import Checkpoint
from dubito.core.checks import checked_device, checked_rows, probe
from dubito.core.errors import check_kind, check_seed
from dubito.core.identity import identify
from dubito.core.likelihood import Likelihood
from dubito.core.method import Method
from dubito.core.model import Model
from dubito.core.network import Network
from dubito.core.posterior import Posterior
from dubito.core.prior import Prior
from dubito.core.randomness import fitting_state
from dubito.core.sources import as_data
from dubito.core.team import Team
from dubito.core.weights import Uncertain
from dubito.priors import Normal
from dubito.priors.inherited import PosteriorPrior


def fit(
    network: nn.Module,
    data: Any,
    likelihood: Likelihood,
    method: Method,
    *,
    prior: Prior | None = None,
    uncertain: Uncertain = None,
    validation: Any = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = True,
) -> Posterior:
    """Fit a posterior over a network's weights. The network itself is left as it was.

    Args:
        network: Any module that returns a tensor, or an object or mapping with `logits`.
        data: A pair (x, y), a `Dataset`, or a loader of pairs or of mappings with `labels`.
        likelihood: From `dubito.likelihoods`.
        method: From `dubito.methods`.
        prior: From `dubito.priors`; by default `Normal()`.
        uncertain: "all", "last_layer" or name patterns; by default the weights that require a
            gradient. The others keep their values.
        validation: Held-out rows, for methods that stop early or tune a setting.
        seed: The same seed gives the same result. The global random state is not used.
        device: Where to compute; by default where the network is.
        progress: Whether to show a bar; by default only on a terminal or in a notebook.
        checkpoint: A folder in which to keep the state of training and sampling. The same call
            takes up a stopped run from there, and gives the same result.
        distributed: Whether the processes of `torchrun` share the work. All must then make the
            same call, and all get the whole posterior.
    """
    check_kind("method", method, Method, "methods.Ensemble()")
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be the path of a folder, got {checkpoint!r}.")
    model = build_model(
        network,
        data,
        likelihood,
        prior=prior,
        uncertain=uncertain,
        validation=validation,
        seed=seed,
        device=device,
        progress=progress,
    )
    with fitting_state(seed, model.network.device):
        if distributed and (team := Team.joined()).size > 1:
            model = _shared(model, method, team)
        if checkpoint is not None:
            folder = Checkpoint(checkpoint, identify(model, method), model.team)
            model = model.replace(checkpoint=folder)
        return method.fit(model.replace(skips_backbone=not method.varies_backbone))


def _shared(model: Model, method: Method, team: Team) -> Model:
    """As in DistributedDataParallel, all processes begin from the first one's weights."""
    network = model.network
    tensors = [network.weights, *network.module.parameters(), *network.module.buffers()]
    own = identify(model, method) | {"network": f"{sum(t.nbytes for t in tensors)} bytes"}
    first, *others = team.collect(own)
    for rank, other in enumerate(others, 1):
        if changed := [name for name in first if first[name] != other[name]]:
            raise ValueError(
                f"The {changed[0]} is {first[changed[0]]} in process 0, but {other[changed[0]]} in "
                f"process {rank}. Make the same call with all the rows in every process (no "
                "DistributedSampler), or give distributed=False for separate fits."
            )
    team.follow(tensor.detach() for tensor in tensors)
    return model.replace(team=team, progress=model.progress if team.rank == 0 else False)


def build_model(
    network: nn.Module,
    data: Any,
    likelihood: Likelihood,
    *,
    prior: Prior | None = None,
    uncertain: Uncertain = None,
    validation: Any = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Model:
    """Check the arguments of `fit` against each other, and join them."""
    prior = Normal() if prior is None else prior
    check_kind("likelihood", likelihood, Likelihood, "likelihoods.Gaussian()")
    check_kind("prior", prior, Prior, "priors.Normal()")
    check_seed(seed)
    train = as_data(data)
    held_out = None if validation is None else as_data(validation, "validation data")
    with torch.inference_mode(False):
        private = Network(network, uncertain, train.sample[0].x, checked_device(device))
        adapted = likelihood.adapt(probe(private, train))
        if isinstance(prior, PosteriorPrior):
            private, adapted = prior.resumed(private, adapted)
        train = checked_rows(train, private, adapted)
        held_out = None if held_out is None else checked_rows(held_out, private, adapted)
        return Model(private, adapted, prior, train, held_out, int(seed), progress)
