"""Ways of asking how sure a model is, of each step or of a whole response."""

from stepdiv.toolkit.confidence.dialogues import Dialogue, follow, play
from stepdiv.toolkit.confidence.estimator import Estimator
from stepdiv.toolkit.confidence.heads import ActivationRegressor, RegressionHead, RewardHead
from stepdiv.toolkit.confidence.judges import Judge, PSufficient, PTrue, Verbalized
from stepdiv.toolkit.confidence.perturbations import perturb_image, rewrite
from stepdiv.toolkit.confidence.reward_model import RewardModel
from stepdiv.toolkit.confidence.self_consistency import SelfConsistency
from stepdiv.toolkit.confidence.tags import TagConfidence, Tags
from stepdiv.toolkit.confidence.white_box import SelfCertainty
from stepdiv.toolkit.models.case import Case
from stepdiv.toolkit.models.endpoint import Endpoint
from stepdiv.toolkit.models.language_model import Missing
from stepdiv.toolkit.models.local import LocalModel

# Pickles name the submodules that this once had, and only a module with a path can have any.
__path__: list[str] = []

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
