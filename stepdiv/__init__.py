from stepdiv.ops.divergence import Divergences, divergences, pairwise_divergences
from stepdiv.ops.stats import TokenStats, entropy, self_certainty, token_stats
