"""Ways of asking how sure a model is, of each step or of a whole response."""

from stepdiv.estimators.dialogues import Dialogue, follow, play
from stepdiv.estimators.estimator import Estimator
from stepdiv.estimators.heads import ActivationRegressor, RegressionHead, RewardHead
from stepdiv.estimators.judges import Judge, PSufficient, PTrue, Verbalized
from stepdiv.estimators.models.case import Case
from stepdiv.estimators.models.endpoint import Endpoint
from stepdiv.estimators.models.local import LocalModel
from stepdiv.estimators.perturbations import perturb_image, rewrite
from stepdiv.estimators.reward_model import RewardModel
from stepdiv.estimators.self_consistency import SelfConsistency
from stepdiv.estimators.tags import TagConfidence, Tags
from stepdiv.estimators.white_box import SelfCertainty
from stepdiv.hosts.client import Missing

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
