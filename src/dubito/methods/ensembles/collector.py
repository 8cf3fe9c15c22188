"""SWAG's moments, gathered inside someone else's training loop."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn

from dubito.core.errors import require_count
from dubito.core.weights import Weight
from dubito.methods.ensembles.moments import Moments


@final
class SWAGCollector:
    """Call `step` after each of the optimiser's steps, and then fit `SWAG(collected=collector)`.

    It holds `rank` + 2 copies of the trainable weights, on the CPU. Keep the learning rate from
    falling to zero meanwhile, or the weights stand still and the posterior is a point.

    Args:
        network: The one that your loop trains.
        start: Steps to pass over before the first record.
        every: Steps from one record to the next.
        rank: Of the covariance, beside its diagonal.
    """

    def __init__(
        self, network: nn.Module, *, start: int = 0, every: int = 1, rank: int = 20
    ) -> None:
        if not isinstance(network, nn.Module):
            raise TypeError(f"The network must be a torch.nn.Module, got {type(network).__name__}.")
        require_count("start", start, least=0)
        require_count("every", every)
        require_count("rank", rank, least=2)
        self.network, self.start, self.every, self.steps = network, start, every, 0
        trainable = {name: p for name, p in network.named_parameters() if p.requires_grad}
        if not trainable:
            raise ValueError("No weight of the network requires a gradient, so none would move.")
        self._shapes = {name: parameter.shape for name, parameter in trainable.items()}
        wide = any(parameter.dtype == torch.float64 for parameter in trainable.values())
        size = sum(shape.numel() for shape in self._shapes.values())
        self._moments = Moments(
            torch.empty(size, dtype=torch.float64 if wide else torch.float32), rank
        )

    @property
    def count(self) -> int:
        """How many times the weights have been recorded."""
        return int(self._moments.counts[0])

    def step(self, *_: Any, **__: Any) -> None:
        """Arguments are ignored, so this serves as `optimizer.register_step_post_hook`'s hook."""
        self.steps += 1
        if self.steps > self.start and (self.steps - self.start) % self.every == 0:
            self.collect()

    def collect(self) -> None:
        """Record the weights now, whatever the step."""
        parts = [self.network.get_parameter(name).detach().flatten() for name in self._shapes]
        self._moments.add(torch.cat([part.to(self._moments.mean) for part in parts]))

    def state_dict(self) -> dict[str, Any]:
        """The count of steps and the moments, to keep with your own checkpoint."""
        return {"steps": self.steps, "moments": [tensor.clone() for tensor in self._moments.state]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        if (shape := state["moments"][-1].shape) != self._moments.kept.shape:
            raise ValueError(
                f"The state has rank and size {tuple(shape)}, and this collector "
                f"{tuple(self._moments.kept.shape)}. Give it the same network and `rank`."
            )
        self.steps = state["steps"]
        for tensor, values in zip(self._moments.state, state["moments"], strict=True):
            tensor.copy_(values)

    def hugging_face_callback(self) -> Any:
        """For `Trainer(callbacks=[...])`."""
        parent = importlib.import_module("transformers").TrainerCallback
        return type("SWAGCallback", (parent,), {"on_step_end": staticmethod(self.step)})()

    def lightning_callback(self) -> Any:
        """For Lightning's `Trainer(callbacks=[...])`, whose checkpoints then hold the moments."""

        def after_batch(trainer: Any, *_: Any) -> None:
            if trainer.global_step > self.steps:  # not so while gradients accumulate
                self.steps = trainer.global_step - 1
                self.step()

        parent = importlib.import_module("lightning.pytorch").Callback
        hooks: dict[str, Any] = {
            "on_train_batch_end": after_batch,
            "state_dict": self.state_dict,
            "load_state_dict": self.load_state_dict,
        }
        return type("SWAGCallback", (parent,), {k: staticmethod(v) for k, v in hooks.items()})()

    def gaussian(self, layout: Sequence[Weight]) -> list[Tensor]:
        """`Moments.gaussian`, for these weights."""
        if self.count < 2:
            raise ValueError(
                f"The collector has recorded the weights {self.count} times in {self.steps} steps, "
                "and needs at least 2. Call its `step` in the loop, or lower `start` or `every`."
            )
        names = [name.replace("_orig_mod.", "") for name in self._shapes]
        shapes = dict(zip(names, self._shapes.values(), strict=True))
        for weight in layout:
            if shapes.get(weight.name) != weight.shape:
                raise ValueError(
                    f"The collector has no weight {weight.name} of shape {tuple(weight.shape)}. "
                    "Give `fit` the network that it watched, and only weights that were trained."
                )
        if not self._moments.mean.isfinite().all():
            raise ValueError("The collected weights hold NaN or infinity: training diverged.")
        sizes, results = [shape.numel() for shape in shapes.values()], []
        for tensor in self._moments.gaussian():
            parts = dict(zip(names, tensor.split(sizes, -1), strict=True))
            results.append(torch.cat([parts[weight.name] for weight in layout], -1))
        return results
