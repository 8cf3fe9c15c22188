"""The features and labels of a CRF's sequences, as sparse matrices and numbers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate, chain, count, pairwise, repeat
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dubito.classical.arrays import Array, numbers
from dubito.classical.sequences import boundaries


class Tokens(NamedTuple):
    """A matrix in compressed rows. SciPy's takes longer to build than a sentence to label."""

    arrays: tuple[Array, Array, Array]  # starts, columns and values, as `crf_loops` reads them
    shape: tuple[int, int]  # (tokens, features)
    sizes: list[int]  # of every sequence, the empty ones too
    names: dict[Any, int] | None  # the column of each named feature

    @property
    def matrix(self) -> Any:
        starts, columns, values = self.arrays
        return sparse.csr_array((values, columns, starts), self.shape, copy=True)

    @property
    def bounds(self) -> Array:
        return np.array([0, *accumulate(filter(None, self.sizes))])

    def split(self, rows: Any) -> list[Any]:
        return [rows[start:stop] for start, stop in pairwise(accumulate(self.sizes, initial=0))]


def tokens(x: Any, lengths: Any, names: dict[Any, int] | None = None) -> Tokens:
    """From sequences of tokens with named features, from a list of matrices, or from one matrix
    and `lengths`. With `names`, features outside it are dropped."""
    if sparse.issparse(x) or getattr(x, "ndim", 0) == 2:
        matrix = _matrix(x)
        data = _numbered(matrix, np.diff(boundaries(lengths, matrix.shape[0])).tolist())
    else:
        if lengths is not None:
            raise ValueError("`lengths` goes with one matrix, and not with a list of sequences.")
        x = list(x)
        if x and (sparse.issparse(x[0]) or getattr(x[0], "ndim", 0) == 2):
            matrix = sparse.vstack([_matrix(each) for each in x], "csr")
            data = _numbered(matrix, [each.shape[0] for each in x])
        else:
            data = _named(x, names)
    if not data.shape[0]:
        raise ValueError("There are no tokens. Give a list of sequences, each a list of tokens.")
    if not np.isfinite(data.arrays[2]).all():
        raise ValueError("A feature's value is NaN or infinite. Leave that feature out.")
    return data


def _matrix(value: Any) -> Any:
    return sparse.csr_array(
        value if sparse.issparse(value) else numbers(value, "x"), dtype=float, copy=True
    )


def _numbered(matrix: Any, sizes: list[int]) -> Tokens:
    arrays = matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32), matrix.data
    return Tokens(arrays, matrix.shape, sizes, None)


def _named(x: list[Any], names: dict[Any, int] | None) -> Tokens:
    items = list(chain.from_iterable(x))
    kinds = set(map(type, items))
    if any(issubclass(kind, str | bytes) or not issubclass(kind, Iterable) for kind in kinds):
        raise TypeError(
            "Each token must be a list of feature names or a dictionary of features, such as "
            f"['word=the'] or {{'word': 'the'}}; got {', '.join(kind.__name__ for kind in kinds)}."
        )
    if valued := any(issubclass(kind, Mapping) for kind in kinds):
        items = [_valued(item) for item in items]
    starts = np.fromiter(accumulate(map(len, items), initial=0), np.uint64, len(items) + 1)
    values = np.ones(starts[-1])
    if valued:
        values = np.fromiter(chain.from_iterable(map(dict.values, items)), float, len(values))
    features = chain.from_iterable(items)
    if names is None:
        growing: dict[Any, int] = defaultdict(count().__next__)
        columns = np.fromiter(map(growing.__getitem__, features), np.int64, len(values))
        names = dict(growing)
        if not all(issubclass(kind, str) for kind in set(map(type, names))):
            raise TypeError(
                "Feature names must be text. Give numbers as one NumPy array a sequence."
            )
    else:
        columns = np.fromiter(map(names.get, features, repeat(-1)), np.int64, len(values))
        if not (known := columns >= 0).all():
            starts = np.concatenate([[0], known.cumsum()]).astype(np.uint64)[starts]
            columns, values = columns[known], values[known]
    arrays = starts, columns.astype(np.uint32), values
    return Tokens(arrays, (len(items), max(len(names), 1)), list(map(len, x)), names)


def _valued(token: Any) -> dict[str, float]:
    """Text is a feature of its own, "name=text". Numbers and truth values are the value."""
    if not isinstance(token, Mapping):
        return dict.fromkeys(token, 1.0)
    features = {}
    for name, value in token.items():
        if isinstance(value, str):
            features[f"{name}={value}"] = 1.0
        elif isinstance(value, Real | np.bool_):
            features[name] = float(value)
        else:
            raise TypeError(f"The feature {name!r} is {value!r}. Give text or a number.")
    return features


def labels(y: Any, data: Tokens) -> Array:
    """All tokens' labels end to end, from a list for each sequence or one flat array."""
    y = list(y)
    if y and np.ndim(y[0]):
        sizes = [len(each) for each in y]
        if len(sizes) != len(data.sizes):
            raise ValueError(f"There are {len(data.sizes)} sequences, but labels for {len(sizes)}.")
        if (wrong := np.flatnonzero(np.not_equal(sizes, data.sizes))).size:
            s = wrong[0]
            raise ValueError(f"Sequence {s} has {data.sizes[s]} tokens but {sizes[s]} labels.")
        y = list(chain.from_iterable(y))
    flat = np.asarray(y)
    if flat.shape != (data.shape[0],):
        raise ValueError(f"There are {data.shape[0]} tokens, but {len(flat)} labels.")
    # Beside text, NumPy would turn a number or NaN into text too.
    mixed = flat.dtype.kind == "U" and not all(issubclass(kind, str) for kind in set(map(type, y)))
    if mixed or flat.dtype.kind == "O" or (flat != flat).any():
        raise ValueError(
            "Every token needs a label, all text or all numbers; one is missing or of another kind."
        )
    return flat
