"""From a stream of logits and tokens to traces: the step rules, and the tracker."""

from stepdiv.core.tracking.callbacks import Step
from stepdiv.core.tracking.classes import BUILT_IN, class_patterns
from stepdiv.core.tracking.rules import parse_rule, rule_settings
from stepdiv.core.tracking.thinking import given_markers, reply_text
from stepdiv.core.tracking.tracker import Tracker, check_options

__all__ = [
    "BUILT_IN",
    "Step",
    "Tracker",
    "check_options",
    "class_patterns",
    "given_markers",
    "parse_rule",
    "reply_text",
    "rule_settings",
]
