"""Importance sampling over a sequence of distributions: particle filters and annealing."""

from jaxis.sequential.annealing.evidence import Annealed, anneal
from jaxis.sequential.filtering import Filtered, particle_filter
from jaxis.sequential.model import StateSpaceModel
from jaxis.sequential.online import FilterState, filter_step, start_filter
from jaxis.sequential.smoothing import Smoothed, particle_smoother

__all__ = [
    "Annealed",
    "FilterState",
    "Filtered",
    "Smoothed",
    "StateSpaceModel",
    "anneal",
    "filter_step",
    "particle_filter",
    "particle_smoother",
    "start_filter",
]
