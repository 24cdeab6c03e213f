"""Monte Carlo coverage experiments on the same core functions that `fit` uses."""

from .model import Model, Noise
from .models import MARKED_MODELS, MODELS
from .results import Results
from .runner import simulate

__all__ = ["MARKED_MODELS", "MODELS", "Model", "Noise", "Results", "simulate"]
