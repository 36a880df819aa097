"""
Adapters that feed a tracker from the libraries that run models.

Those for transformers take seconds to import, so `stepdiv` exports them lazily.
"""

from stepdiv.core.integrations.vllm_support import check_config

__all__ = ["check_config"]
