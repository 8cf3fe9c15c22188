"""IVON as a PyTorch optimiser, for training loops of the user's own."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor, nn

from dubito.core.errors import check_positive, require_count
from dubito.core.likelihood import Likelihood
from dubito.core.model import Model
from dubito.core.prior import Prior
from dubito.core.randomness import borrowed_global_state, derive
from dubito.core.training import Step
from dubito.fitting import build_model
from dubito.methods.variational.family import IndependentNormals
from dubito.methods.variational.ivon import IVON, NEWTON_RATE, OnlineNewton
from dubito.methods.variational.noise import NoisePool
from dubito.methods.variational.objective import count_targets, finish
from dubito.methods.variational.posterior import VariationalPosterior


@final
class IVONOptimizer(torch.optim.Optimizer):
    """Takes the place of AdamW, for the weights that require a gradient, and needs no other change
    to the loop: between steps the network holds a draw of its weights, and after the last one
    their mean. Make it once the network is on its device.

    The loss must be the mean negative log likelihood of a batch's targets, as cross-entropy is and
    as `loss` gives for any likelihood. Do not clip gradients, which would hide the curvature.

    Args:
        data: The training rows, as `dubito.fit` takes them.
        steps: How many times `step` will be called. The warm-up and the decay are built in.
        lr: The share of a Newton step that is taken.
        prior: As for `dubito.fit`.
        temperature: As for `methods.IVON`.
    """

    def __init__(
        self,
        network: nn.Module,
        data: Any,
        likelihood: Likelihood,
        *,
        steps: int,
        lr: float = NEWTON_RATE,
        prior: Prior | None = None,
        temperature: float | None = None,
        seed: int = 0,
    ) -> None:
        require_count("steps", steps)
        check_positive("lr", lr)
        self._method = IVON(temperature=temperature)
        model = build_model(network, data, likelihood, prior=prior, seed=seed)
        with torch.no_grad(), borrowed_global_state(seed, model.network.device):
            objective = self._method.objective(_begun_in_own_units(model))
        self._newton = OnlineNewton(dataclasses.replace(objective, steps=steps))
        self._prior = objective.prior
        self._network, self._data, self._given = network, model.data, likelihood
        self._likelihood, self._targets = model.likelihood, count_targets(model)
        self._batch, self._seed, self._steps = model.data.sample[0], seed, steps
        self._names = [weight.name for weight in model.network.layout]
        own = {name.replace("_orig_mod.", ""): p for name, p in network.named_parameters()}
        self._noise = nn.Parameter(model.split(self._newton.mean)[1].clone())
        self._parameters: list[Tensor] = [own[name] for name in self._names]
        self._parameters += [self._noise] if len(self._noise) else []
        self._theta, self._grad = torch.empty(2, model.size).to(self._newton.mean)
        sizes = [parameter.numel() for parameter in self._parameters]
        self._views = [
            part.view_as(parameter)
            for part, parameter in zip(self._theta.split(sizes), self._parameters, strict=True)
        ]
        self._pool = NoisePool(model.size, derive(seed, "training"), self._theta)
        self._done, self._drawing = 0, True
        super().__init__(self._parameters, {"lr": lr})
        self._place()

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The mean negative log likelihood of a batch. It trains any noise level too."""
        values = self._likelihood.log_prob(outputs[None].to(self._noise), y, self._noise[None])
        return -values.sum() * (self._data.rows / (len(y) * self._targets))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the distribution from the present gradients, and put a new draw in the network."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._done == self._steps:
            message = f"IVONOptimizer was given steps={self._steps}; further steps change nothing."
            warnings.warn(message, stacklevel=1)
            return loss
        if not self._drawing:
            raise ValueError("The network holds its mean weights. Use optimizer.train() first.")
        if len(self._noise) and self._noise.grad is None:
            raise ValueError(
                f"{type(self._likelihood).__name__} has a noise level to learn, which your loss "
                "leaves out. Use optimizer.loss(outputs, y) as the loss."
            )
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        grad = torch.cat([part.flatten() for part in parts], out=self._grad).mul_(-self._targets)
        self._noise.grad = None
        if self._prior.sampled is not None:
            size = len(grad) - len(self._noise)
            pull = self._prior.sampled.value_and_grad(self._theta[None, :size])[1]
            grad[:size].add_(pull[0], alpha=self._newton.temperature)
        response = torch.mul(grad, self._epsilon(), out=self._theta)
        self._done += 1
        step = Step(self._batch, self._done, self._steps, checkpoint=False)
        weight = self._newton.temperature * self._method.warmth(step)
        self._newton.climb(grad, response, step, self.param_groups[0]["lr"], weight)
        self._place()
        return loss

    def eval(self) -> None:
        """Put the mean weights in the network, to validate or to save it."""
        self._drawing = False
        self._place()

    def train(self) -> None:
        """Put the draw back."""
        if not self._drawing:
            self._drawing = True
            self._place()

    def posterior(self) -> VariationalPosterior:
        """As `dubito.fit` gives with `methods.IVON`. Training further does not change it."""
        family = IndependentNormals(self._newton.mean.clone(), self._newton.std.clone())
        if not (family.mean.isfinite().all() and family.std.isfinite().all()):
            raise ValueError("Training diverged: the weights are not finite. Check the loss.")
        model = build_model(
            self._network, self._data, self._given, uncertain=self._names, seed=self._seed
        )
        with torch.no_grad(), borrowed_global_state(self._seed, model.network.device):
            model = model.replace(network=model.network.for_training(model.example))
            return finish(
                model, self._prior, family, self._newton.temperature, 10 * self._data.rows
            )

    def state_dict(self) -> dict[str, Any]:
        """Apart from PyTorch's own entries, which it would round to the parameters' type."""
        own = {"newton": self._saved(), "done": self._done, "temperature": self._newton.temperature}
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up a run from what `state_dict` gave."""
        given = state_dict.get("newton", [])
        if [tensor.shape for tensor in given] != [tensor.shape for tensor in self._saved()]:
            raise ValueError("This state is of another optimiser or network. Give IVON's own.")
        super().load_state_dict(state_dict)
        for own, tensor in zip(self._saved(), given, strict=True):
            own.copy_(tensor)
        self._done = min(state_dict["done"], self._steps)
        self._newton.temperature = state_dict["temperature"]
        self._place()

    def _saved(self) -> list[Tensor]:
        """A resumed network looks trained, so what followed from its first weights is kept too."""
        return [*self._newton.state, self._newton.reach, self._prior.center]

    def _epsilon(self) -> Tensor:
        return self._pool.take(self._theta.shape, self._done + 1)

    @torch.no_grad()
    def _place(self) -> None:
        if self._drawing and self._done < self._steps:
            torch.addcmul(self._newton.mean, self._newton.std, self._epsilon(), out=self._theta)
        else:
            self._theta.copy_(self._newton.mean)
        torch._foreach_copy_(self._parameters, self._views)


def _begun_in_own_units(model: Model) -> Model:
    """`fit` may standardise the targets, but the user's loss reads the outputs as they are."""
    start = model.start()
    weights = model.network.weights
    theta = torch.cat([weights, model.initial_noise(weights)])[None]
    begun = dataclasses.replace(start, theta=theta)
    return start.model.replace(likelihood=model.likelihood, begun=begun)
