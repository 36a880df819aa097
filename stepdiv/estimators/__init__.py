"""Ways of asking how sure a model is, of each step or of a whole response."""

from stepdiv.estimators.asking import Judge, PSufficient, PTrue, SelfConsistency, Verbalized
from stepdiv.estimators.base import Estimator
from stepdiv.estimators.case import Case
from stepdiv.estimators.dialogues import Dialogue, follow, play
from stepdiv.estimators.endpoint import Endpoint
from stepdiv.estimators.heads import ActivationRegressor, RegressionHead, RewardHead
from stepdiv.estimators.language_model import Missing
from stepdiv.estimators.local import LocalModel
from stepdiv.estimators.perturbations import perturb_image, rewrite
from stepdiv.estimators.reading import SelfCertainty
from stepdiv.estimators.reward import RewardModel
from stepdiv.estimators.tags import TagConfidence, Tags

__all__ = [
    "ActivationRegressor",
    "Case",
    "Dialogue",
    "Endpoint",
    "Estimator",
    "Judge",
    "LocalModel",
    "Missing",
    "PSufficient",
    "PTrue",
    "RegressionHead",
    "RewardHead",
    "RewardModel",
    "SelfCertainty",
    "SelfConsistency",
    "TagConfidence",
    "Tags",
    "Verbalized",
    "follow",
    "perturb_image",
    "play",
    "rewrite",
]
