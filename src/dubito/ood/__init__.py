"""Scores that are high for unfamiliar rows, and thresholds with a stated rate of false alarms."""

from dubito.ood.detectors import DensityDetector, Detector, OutputDetector, TableDetector, threshold
from dubito.ood.distances import Mahalanobis, Neighbors
from dubito.ood.networks import features, odin
from dubito.ood.scores import energy, entropy, likelihood_ratio, max_softmax, mutual_information

__all__ = [
    "DensityDetector",
    "Detector",
    "Mahalanobis",
    "Neighbors",
    "OutputDetector",
    "TableDetector",
    "energy",
    "entropy",
    "features",
    "likelihood_ratio",
    "max_softmax",
    "mutual_information",
    "odin",
    "threshold",
]
