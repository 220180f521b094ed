"""The value of a target policy, from the logs of a behaviour policy."""

from jaxis.offpolicy.evaluation import evaluate

__all__ = ["evaluate"]
