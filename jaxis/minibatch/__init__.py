"""Importance-sampled minibatches for training (Katharopoulos and Fleuret 2017, 2018)."""

from jaxis.minibatch.planning import SamplerState
from jaxis.minibatch.sampler import Sampler
from jaxis.minibatch.scores import gradient_score, loss_score

__all__ = ["Sampler", "SamplerState", "gradient_score", "loss_score"]
