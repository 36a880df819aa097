"""From a stream of logits and tokens to traces: the step rules, and the tracker."""

from stepdiv.core.tracking.callbacks import Step
from stepdiv.core.tracking.classes import BUILT_IN
from stepdiv.core.tracking.rules import parse_rule
from stepdiv.core.tracking.tracker import Tracker
from stepdiv.core.tracking.vocabulary import CLOSE_THINKING, OPEN_THINKING

__all__ = ["BUILT_IN", "CLOSE_THINKING", "OPEN_THINKING", "Step", "Tracker", "parse_rule"]
