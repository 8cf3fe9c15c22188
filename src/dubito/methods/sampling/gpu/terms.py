"""Stand-ins for one chain's tensors, whose arithmetic writes Triton source.

They have the methods of `dubito.fused.tensors`. A number is float64, and a vector float32.
"""

from collections.abc import Callable
from typing import Any

from dubito.fused.in_place import InPlace


class Source:
    """The lines of a function's body."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def term(self, formula: str, vector: bool = False, boolean: bool = False) -> "Term":
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {formula}")
        return Term(self, name, vector, boolean)


def _method(formula: str, boolean: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> "Term":
        vector = any(isinstance(each, Term) and each.vector for each in operands)
        # Adding zero refuses anything but a number, since this text is run.
        parts = (o.text(vector) if isinstance(o, Term) else f"({o + 0})" for o in operands)
        return operands[0].source.term(formula.format(*parts), vector, boolean)

    return apply


class Term:
    def __init__(self, source: Source, name: str, vector: bool, boolean: bool = False) -> None:
        self.source, self.name, self.vector, self.boolean = source, name, vector, boolean

    def text(self, among_vectors: bool = False) -> str:
        narrowed = among_vectors and not self.vector and not self.boolean
        return f"{self.name}.to(tl.float32)" if narrowed else self.name

    __add__ = __radd__ = _method("{0} + {1}")
    __mul__ = __rmul__ = _method("{0} * {1}")
    __sub__, __rsub__ = _method("{0} - {1}"), _method("{1} - {0}")
    __truediv__, __rtruediv__ = _method("{0} / {1}"), _method("{1} / {0}")
    __lt__, __le__ = _method("{0} < {1}", True), _method("{0} <= {1}", True)
    __gt__, __ge__ = _method("{0} > {1}", True), _method("{0} >= {1}", True)
    __and__, __or__ = _method("{0} & {1}", True), _method("{0} | {1}", True)
    __neg__, __invert__ = _method("-{0}"), _method("{0} == 0", True)
    exp, log, abs = _method("tl.exp({0})"), _method("tl.log({0})"), _method("tl.abs({0})")
    sqrt, rsqrt = _method("tl.sqrt({0})"), _method("1 / tl.sqrt({0})")
    expm1 = _method("tl.where(tl.abs({0}) < 1e-5, {0} + {0} * {0} / 2, tl.exp({0}) - 1)")
    log1p = _method("tl.where(tl.abs({0}) < 1e-5, {0} - {0} * {0} / 2, tl.log(1 + {0}))")
    clamp_min = _method("tl.where({0} < {1}, {1}, {0})")
    clamp_max = _method("tl.where({0} > {1}, {1}, {0})")
    where = _method("tl.where({1}, {0}, {2})")
    isfinite = _method('tl.abs({0}) < float("inf")', True)
    frac = _method("{0} - tl.floor({0})")  # of what is not negative

    def __pow__(self, exponent: float) -> "Term":
        return self * self if exponent == 2 else (exponent * self.log()).exp()

    def __bool__(self) -> bool:
        raise TypeError("A step cannot branch on a chain's values. Use `Tensor.where`.")

    def sum(self, dim: int, keepdim: bool) -> "Term":
        assert self.vector and dim == -1 and keepdim
        return self.source.term(f"tl.sum(tl.where(inside, {self.text()}, 0.0)).to(tl.float64)")


class Stored(Term, InPlace):
    """A number or a vector in memory. It is read when first used, and written by `release`."""

    def __init__(self, source: Source, address: str, vector: bool) -> None:
        super().__init__(source, "", vector)
        self.address, self.changed = address, False
        self._places = f"{address} + lanes, " if vector else f"{address}, "
        self._mask = "mask=inside" if vector else ""

    def text(self, among_vectors: bool = False) -> str:
        if not self.name:
            self.name = self.source.term(f"tl.load({self._places}{self._mask})").name
        return super().text(among_vectors)

    def release(self) -> None:
        if self.changed:
            self.source.lines.append(f"tl.store({self._places}{self.name}, {self._mask})")
        self.name, self.changed = "", False

    def copy_(self, value: Any) -> "Stored":
        if isinstance(value, Term) and value.vector == self.vector and not value.boolean:
            self.name = value.text()
        else:
            self.name = (
                Term(self.source, "zeros" if self.vector else "zero", self.vector) + value
            ).name
        self.changed = True
        return self
