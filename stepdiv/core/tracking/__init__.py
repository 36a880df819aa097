"""From a stream of logits and tokens to traces: the step rules, and the tracker."""
