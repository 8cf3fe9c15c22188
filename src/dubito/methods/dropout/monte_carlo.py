"""Dropout left on when predicting (Gal and Ghahramani 2016)."""

import dataclasses
from dataclasses import dataclass
from typing import final

from dubito.core.errors import check_level
from dubito.core.model import Model
from dubito.core.training import Schedule, Training
from dubito.methods.dropout.inserted import InsertedDropout
from dubito.methods.dropout.masks import hard_mask, insertion_points
from dubito.methods.dropout.own import survey
from dubito.methods.dropout.posterior import DropoutPosterior
from dubito.methods.joint import train_jointly
from dubito.methods.map import MAP


@final
@dataclass(frozen=True, kw_only=True)
class MCDropout(Training):
    """The network's own dropout layers, or with `rate`, dropout inserted before each uncertain
    matrix that does not read the raw inputs. Batch norm stays in evaluation mode.

    `epochs=0` takes a trained network as it is.
    """

    rate: float | None = dataclasses.field(default=None, kw_only=False)
    reinitialize: bool | None = None

    def __post_init__(self) -> None:
        # Zero epochs are allowed here alone.
        Schedule(
            epochs=self.epochs or None, batch_size=self.batch_size, learning_rate=self.learning_rate
        )
        if self.rate is not None:
            check_level("rate", self.rate)

    @property
    def varies_backbone(self) -> bool:
        return self.rate is None

    def fit(self, model: Model) -> DropoutPosterior:
        if self.epochs == 0 and (model.skill <= 0 or self.reinitialize):
            raise ValueError(
                "With epochs=0 nothing is trained, but the network is no better on the data than a "
                "constant, or is to be reinitialised. Give `epochs`, or leave it out."
            )
        if self.rate is None:
            return self._with_own_layers(model)
        rate, (axes, intercepted) = self.rate, insertion_points(model)
        point = model.start(1, self.reinitialize)
        if self.epochs != 0:
            dropout = InsertedDropout(axes, intercepted, lambda _, u: hard_mask(u, rate))
            point = train_jointly(self, point, dropout.backward)
        return DropoutPosterior.at(point, rates=dict.fromkeys(axes, rate), axes=axes)

    def _with_own_layers(self, model: Model) -> DropoutPosterior:
        rates, own_layers = survey(model.network, model.example)
        if not (rates or own_layers):
            raise ValueError(
                "The network has no dropout. Give `rate` to insert it, as in MCDropout(rate=0.1), "
                "or use ConcreteDropout(), which learns the rates."
            )
        point = model.start(1, self.reinitialize)
        if self.epochs != 0:
            point = MAP(
                epochs=self.epochs, batch_size=self.batch_size, learning_rate=self.learning_rate
            ).settle(point)
        axes = dict.fromkeys(rates, 1)
        return DropoutPosterior.at(point, rates=rates, axes=axes, own_layers=own_layers)
