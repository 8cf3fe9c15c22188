"""A way to get from a model to a posterior."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from dubito.core.model import Model
from dubito.core.posterior import Posterior


@dataclass(frozen=True)
class Method(ABC):
    """A frozen dataclass of settings, every one with a default, checked in `__post_init__`."""

    @property
    def varies_backbone(self) -> bool:
        """Whether layers before the uncertain weights must run anew at each step."""
        parts = vars(self).values()
        return any(part.varies_backbone for part in parts if isinstance(part, Method))

    @abstractmethod
    def fit(self, model: Model) -> Posterior:
        """The posterior of a model. `dubito.fit` calls this with gradients off, and with the
        global random state seeded."""
