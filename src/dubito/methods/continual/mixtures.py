"""Ensembles are updated member by member."""

import dataclasses
from typing import Any

from dubito.core.posterior import MixedPosterior, updated
from dubito.core.randomness import derive
from dubito.core.sources import as_data


@updated.register
def update_members(
    posterior: MixedPosterior, data: Any, *, seed: int | None = None, **options: Any
) -> MixedPosterior:
    """The members keep equal shares: weighing them by their evidence would leave only one."""
    rows = as_data(data)
    members: list[Any] = [
        member.update(rows, seed=None if seed is None else derive(seed, k), **options)
        for k, member in enumerate(posterior.members)
    ]
    return dataclasses.replace(posterior, members=members)
