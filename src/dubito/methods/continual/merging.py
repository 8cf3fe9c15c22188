"""The sum of two curvatures under one prior, in the form of the first. So a posterior is no larger,
and no slower to train against, after the hundredth update than after the first."""

import dataclasses

import torch
from torch import Tensor

from dubito.methods.laplace.bases import eigenvectors
from dubito.methods.laplace.curvature import Block, Curvature
from dubito.methods.laplace.kronecker import KroneckerBlock
from dubito.methods.laplace.planning import Part
from dubito.methods.laplace.spectral import SpectralBlock

_GROWN_RANK, _GROWN_VALUES = 2048, 2**24  # a low-rank form loses nothing up to these


def parts_like(curvature: Curvature, gradients: int) -> list[Part]:
    """The plan that measures so many more gradients in the same blocks."""

    def part(block: Block) -> Part:
        if isinstance(block, KroneckerBlock):
            return Part(block.matrices, None, block.left is not None, block.right is not None)
        assert isinstance(block, SpectralBlock)
        most = _most_rank(block)
        return Part(block.matrices, most if block.form == "full" else min(most, gradients))

    return list(map(part, curvature.blocks))


def merged(old: Curvature, new: Curvature) -> Curvature:
    def one(first: Block, second: Block) -> Block:
        if isinstance(first, KroneckerBlock) and isinstance(second, KroneckerBlock):
            return _kronecker(first, second)
        assert isinstance(first, SpectralBlock) and isinstance(second, SpectralBlock)
        return _spectral(first, second)

    return Curvature(tuple(map(one, old.blocks, new.blocks)))


def _most_rank(block: SpectralBlock) -> int:
    size, rank = block.basis.shape
    return max(rank, min(size, _GROWN_RANK, _GROWN_VALUES // size))


def _spectral(old: SpectralBlock, new: SpectralBlock) -> SpectralBlock:
    root = torch.cat([b.basis.double() * b.eigenvalues.double().sqrt() for b in (old, new)], 1)
    basis, singular, _ = torch.linalg.svd(root, full_matrices=False)
    rank = _most_rank(old)
    values, basis = singular[:rank].square().to(old.basis), basis[:, :rank].to(old.basis)
    return dataclasses.replace(old, eigenvalues=values, basis=basis.contiguous())


def _kronecker(old: KroneckerBlock, new: KroneckerBlock) -> KroneckerBlock:
    """The bases are those of the sum's partial traces, and the eigenvalues are its exact diagonal
    in them. Ritter, Botev and Barber (2018) keep a pair of factors for every task instead."""
    values = [old.eigenvalues, new.eigenvalues]
    left = right = None
    if old.left is not None and new.left is not None:
        left, turned = _common_basis([old.left, new.left], [each.mT for each in values])
        values = [each.mT for each in turned]
    if old.right is not None and new.right is not None:
        scales = old.precision.sqrt().mT
        right, values = _common_basis([old.right * scales, new.right * scales], values)
        right = right / scales
    return dataclasses.replace(old, eigenvalues=values[0] + values[1], left=left, right=right)


def _common_basis(bases: list[Tensor], values: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """For orthogonal bases of the last axis of `values`: one for all, and the values in it."""
    pairs = list(zip(bases, values, strict=True))
    traces = [(basis * own.sum(1, keepdim=True)) @ basis.mT for basis, own in pairs]
    common = eigenvectors(torch.stack(traces).sum(0))
    return common, [own @ (basis.mT @ common).square() for basis, own in pairs]
