"""Checking rows against a network and a likelihood, and putting them where the network is."""

import torch

from dubito.core.data import Data, TensorData
from dubito.core.inputs import row_tensors
from dubito.core.likelihood import Likelihood, Probe
from dubito.core.network import Network

_RESIDENT_BYTES = 2**31  # larger tensors go to the network's device and type batch by batch


def checked_device(device: torch.device | str | None) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use the device {device!r} ({error}). Try device='cpu'.") from None


def probe(network: Network, data: Data) -> Probe:
    batch = data.sample[0].take(slice(2))
    with torch.no_grad():
        outputs = network.outputs(network.weights[None], batch.x)[0]
    if not outputs.isfinite().all():
        raise ValueError("The network's output holds NaN or infinity. Check its weights.")
    operation = network.trace(batch.x).last_operation
    return Probe(outputs, batch.y, data.targets, operation, network.causal)


def checked_rows(data: Data, network: Network, likelihood: Likelihood) -> Data:
    """The same rows, if a likelihood that is already adapted can score them."""
    seen = probe(network, data)
    likelihood.adapt(seen)  # refuses targets of the wrong kind
    rows = len(seen.targets) if seen.targets.shape[1:] == seen.y.shape[1:] else len(seen.y)
    try:
        noise = seen.outputs.new_zeros(1, likelihood.noise_size)
        likelihood.log_prob(seen.outputs[None], seen.y, noise)
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"The targets have shape {(rows, *seen.y.shape[1:])} and the network's output "
            f"{(rows, *seen.outputs.shape[1:])}, which {type(likelihood).__name__} cannot match. "
            "Reshape the targets, change the last layer, or choose another likelihood."
        ) from error
    return _resident(data, network)


def _resident(data: Data, network: Network) -> Data:
    if not isinstance(data, TensorData):
        return data
    whole = data.whole
    if sum(tensor.nbytes for tensor in row_tensors(whole.x)) > _RESIDENT_BYTES:
        return data
    weights = None if whole.weights is None else whole.weights.to(network.device)
    return TensorData(
        network.prepare(whole.x), whole.y.to(network.device), weights, data.batch_size
    )
