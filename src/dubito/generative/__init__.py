"""Deep generative and energy-based models."""

from dubito.generative.energy import EnergyModel
from dubito.generative.flow import Flow
from dubito.generative.machines import RBM, DeepBeliefNetwork, DeepBoltzmannMachine
from dubito.generative.score import ScoreModel
from dubito.generative.spen import SPEN
from dubito.generative.vae import VAE

__all__ = [
    "RBM",
    "SPEN",
    "VAE",
    "DeepBeliefNetwork",
    "DeepBoltzmannMachine",
    "EnergyModel",
    "Flow",
    "ScoreModel",
]
