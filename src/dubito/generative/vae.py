"""Variational autoencoders (Kingma and Welling 2014), and wake-sleep for binary latents."""

import math
from dataclasses import dataclass
from typing import Any, Self, final

import torch
from torch import Tensor, nn

from dubito.core.data import Batch, TensorData
from dubito.core.distributions import Bell, Distribution
from dubito.core.errors import check_choice, check_count, require_count
from dubito.core.inputs import as_tensor, check_columns
from dubito.core.randomness import derive, stream
from dubito.core.rows import as_rows
from dubito.core.storage import saved
from dubito.core.training import Adam, Step
from dubito.generative.bits import Bits, are_bits, draw_bits
from dubito.generative.latents import BinaryLatents, NormalLatents
from dubito.generative.model import Generative
from dubito.generative.networks import (
    Parts,
    adopted,
    default_width,
    in_blocks,
    output_size,
    with_gradient,
)
from dubito.generative.reading import exact, gathered
from dubito.likelihoods.poisson import Counts
from dubito.nn import MLP

_SUPPORTS = {"gaussian": "real", "bernoulli": "binary", "poisson": "counts"}
_POSTERIORS = ("normal", "planar", "radial", "coupling", "binary")
_WARM_UP = 10  # epochs in which the prior's weight rises from zero; more let few rows be memorised


@saved
@final
@dataclass(kw_only=True, eq=False)
class VAE(Generative):
    """Latents, a `decoder` from them to each value's mean, logit or log rate, and an `encoder`
    from a row to the latents' means and then log deviations (for binary latents, their logits).

    `likelihood` is "gaussian", "bernoulli" or "poisson"; by default Bernoulli if all values are 0
    or 1, and else Gaussian. With several `draws`, training raises the importance-weighted bound
    (Burda et al. 2016). `posterior` is "normal"; that followed by `flow_depth` steps of a "planar",
    "radial" or "coupling" flow; or "binary", which trains by wake-sleep (Hinton et al. 1995). There
    are by default half as many `latents` as columns, from 2 (8 if binary) to 32.
    """

    encoder: nn.Module | None = None
    decoder: nn.Module | None = None
    latents: int | None = None
    likelihood: str | None = None
    posterior: str = "normal"
    flow_depth: int = 4
    draws: int = 1

    _networks = ("encoder", "decoder")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("likelihood", self.likelihood, (None, *_SUPPORTS))
        check_choice("posterior", self.posterior, _POSTERIORS)
        check_count("latents", self.latents)
        require_count("flow_depth", self.flow_depth)
        require_count("draws", self.draws)

    def fit(self, x: Any) -> Self:
        """Fit to rows of any shape: an array, a frame, a `Dataset` or a loader. A Bernoulli model
        takes values between 0 and 1 as chances, and draws bits anew at each step."""
        if self.likelihood:
            return self._fit(x, _SUPPORTS[self.likelihood])
        x = gathered(x)
        return self._fit(x, "binary" if are_bits(as_rows(x, "data")) else "real")

    def log_prob(self, x: Any, draws: int = 256) -> Tensor:
        """The importance-weighted bound on each row's log density, which more `draws` tighten."""
        return self._evaluate(x, draws, 0).logsumexp(1) - math.log(draws)

    def elbo(self, x: Any, draws: int = 256, refine: int = 0) -> Tensor:
        """Each row's ELBO, after `refine` steps that fit its posterior to that row alone."""
        return self._evaluate(x, draws, refine).mean(1)

    def amortization_gap(self, x: Any, draws: int = 256, refine: int = 200) -> Tensor:
        """The nats that each row loses by the encoder's guess (Cremer et al. 2018)."""
        return self.elbo(x, draws, refine) - self.elbo(x, draws)

    def sample(self, n: int, seed: int = 0) -> Tensor:
        """`n` new rows, noise included, the same for the same `seed`."""
        zeros, generator = self._zeros(n, 1), self._stream("sample", seed)
        z = self.parts.latents.prior_draws(zeros.expand(n, self.parts.latents.size), generator)
        rows = in_blocks(lambda z: self._decode(z).sample(generator), z, values=self._values)
        return self.layout.written(rows)

    def impute(self, x: Any, draws: int = 100, seed: int = 0) -> Tensor:
        """Completions (draws, rows, ...) of rows with NaN where a value is missing.

        Latents are annealed from the prior to each row's posterior given its known values. That
        needs no encoder, and finds answers that lie apart.
        """
        require_count("draws", draws)
        layout, generator = self.layout, self._stream("impute", seed)
        check_columns(x, layout.columns)
        given = exact(as_tensor(x, "data")).to(layout.gap.device)
        filled = as_rows(given.masked_fill(given.isnan(), 0), "data", columns=layout.width)
        known = ~given.isnan().reshape(filled.shape)
        rows = layout.read(filled.view_as(given)) * known

        def complete(rows: Tensor, known: Tensor) -> Tensor:
            def fit(z: Tensor) -> Tensor:
                return self._log_likelihood(z, rows, known)

            zeros = rows.new_zeros(draws, len(rows), self.parts.latents.size)
            z = self.parts.latents.posterior_draws(fit, zeros, generator)
            return self._decode(z).sample(generator).transpose(0, 1)

        result, open_rows = filled.to(rows).repeat(draws, 1, 1), ~known.all(1)
        if open_rows.any():
            values = max(draws, 32) * self._values
            drawn = in_blocks(complete, rows[open_rows], known[open_rows], values=values)
            drawn = layout.written(drawn.transpose(0, 1)).reshape(draws, len(drawn), -1)
            result[:, open_rows] = result[:, open_rows].where(known[open_rows], drawn)
        return result.view(draws, len(rows), *layout.shape)

    def _build(self) -> nn.Module:
        layout, binary = self.layout, self.posterior == "binary"
        example, each = layout.shaped(self._zeros(2)), 1 if binary else 2
        size = self.latents or min(32, max(8 if binary else 2, layout.width // 2))
        hidden = [default_width(layout.width)] * 2
        if self.encoder is None:
            dense = MLP([layout.width, *hidden, each * size], "silu", derive(self.seed, "encoder"))
            encoder: nn.Module = nn.Sequential(nn.Flatten(), dense)
        else:
            size = self.latents or max(1, output_size(self.encoder, example, "encoder") // each)
            encoder = adopted(self.encoder, example, each * size, "encoder")
        if self.decoder is None:
            decoder: Any = MLP([size, *hidden, layout.width], "silu", derive(self.seed, "decoder"))
            starts = {
                "binary": layout.mean.logit(1e-3),
                "counts": layout.mean.clamp_min(1e-3).log(),
            }
            if layout.support in starts:
                decoder.layers[-1].bias.data.copy_(starts[layout.support])
        else:
            try:
                decoder = adopted(self.decoder, self._zeros(2, size), layout.width, "decoder")
            except ValueError as error:
                raise ValueError(f"{error} The decoder was given latents={size}.") from error
        generator = stream(self.seed, "weights")
        return Parts(
            encoder=encoder,
            decoder=decoder,
            latents=BinaryLatents(size)
            if binary
            else NormalLatents(size, self.posterior, self.flow_depth, generator),
            # The log deviation in tenths, so that it keeps pace with the weights.
            noise=nn.Parameter(torch.full((layout.width,), -0.1), layout.support == "real"),
        )

    def _encode(self, rows: Tensor) -> Tensor:
        layout, counts = self.layout, self.layout.support == "counts"
        rows = rows.log1p() if counts else rows
        if layout.support != "real" and self.encoder is None:
            rows = rows - (layout.mean.log1p() if counts else layout.mean).to(rows)
        return self.parts.encoder(layout.shaped(rows)).reshape(len(rows), -1)

    def _decode(self, z: Tensor) -> Distribution:
        outputs = self.parts.decoder(z.flatten(0, -2)).reshape(*z.shape[:-1], -1)
        if self.layout.support == "binary":
            return Bits(outputs)
        if self.layout.support == "counts":
            return Counts(outputs.clamp_max(40))
        floor = self.layout.gap.square() / 12 + 1e-6  # the variance of rounding to the gap
        return Bell(outputs, ((20 * self.parts.noise).exp() + floor).sqrt())

    def _log_likelihood(self, z: Tensor, rows: Tensor, known: Tensor | None = None) -> Tensor:
        values = self._decode(z).log_prob(rows)
        return (values if known is None else values * known).sum(-1)

    def _train(self, data: TensorData) -> None:
        latents, warm_up = self.parts.latents, min(0.3, _WARM_UP / self._epochs(data))
        shaded = self.layout.support == "binary" and not are_bits(data.whole.x)

        def objective(batch: Batch, generator: torch.Generator, fraction: float) -> Tensor:
            rows = draw_bits(batch.x, generator) if shaded else batch.x
            z, log_ratio = latents.draw(self._encode(rows), self.draws, generator)
            # At full weight from the start, the prior switches latents off before the decoder has
            # found a use for them, and they stay off (Sønderby et al. 2016).
            weight = 1.0 if self.posterior == "binary" else min(1.0, fraction / warm_up)
            log_weights = self._log_likelihood(z, rows).add(log_ratio, alpha=weight)
            bound = log_weights.logsumexp(0) if self.draws > 1 else log_weights.squeeze(0)
            if self.posterior != "binary" or not self.parts.training:
                return bound
            # That was the wake phase. Asleep, the encoder learns the causes of the model's dreams.
            causes = latents.prior_draws(torch.zeros_like(z[0]), generator)
            dreams = self._decode(causes).sample(generator).detach()
            return bound + Bits(self._encode(dreams)).log_prob(causes).sum(1)

        self._climb_validated(objective, data, 3e-3)

    def _evaluate(self, x: Any, draws: int, refine: int) -> Tensor:
        """Log importance weights (rows, draws)."""
        require_count("draws", draws)
        require_count("refine", refine, least=0)

        def weigh(rows: Tensor, code: Tensor) -> Tensor:
            z, log_ratio = self.parts.latents.draw(code, draws, self._stream("bound"), shared=True)
            return (self._log_likelihood(z, rows) + log_ratio).T

        rows = self.layout.read(x)
        code = in_blocks(lambda rows: self._refined(rows, refine), rows, values=8 * self._values)
        return in_blocks(weigh, rows, code, values=draws * self._values) - self.layout.log_volume

    def _refined(self, rows: Tensor, steps: int) -> Tensor:
        code, generator = self._encode(rows).contiguous(), self._stream("refine")

        @with_gradient
        def elbo(code: Tensor) -> Tensor:
            return self.parts.latents.ascent(
                lambda z: self._log_likelihood(z, rows), code, generator
            )

        adam, batch = (
            Adam(code, code.new_tensor(self.parts.latents.refining_rate)),
            Batch(rows, rows),
        )
        for number in range(1, steps + 1):
            adam.climb(elbo(code)[1], Step(batch, number, steps, checkpoint=False))
        return code
