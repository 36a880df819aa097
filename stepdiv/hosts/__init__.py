"""
Adapters that make traces from the libraries and the servers that run models.

Those for transformers take seconds to import, so `stepdiv` exports them lazily.
"""

from stepdiv.hosts.completions import as_json, prompt_text, trace_of
from stepdiv.hosts.replies import Choice, read_choices
from stepdiv.hosts.vllm_async import TracedEngine
from stepdiv.hosts.vllm_server import Middleware
from stepdiv.hosts.vllm_support import check_config, worker_settings

__all__ = [
    "Choice",
    "Middleware",
    "TracedEngine",
    "as_json",
    "check_config",
    "prompt_text",
    "read_choices",
    "trace_of",
    "worker_settings",
]
