"""
Adapters that make traces from the libraries and the servers that run models.

Those for transformers take seconds to import, so `stepdiv` exports them lazily.
"""

from stepdiv.hosts.chat_requests import prompt_of, prompt_text, settings_of
from stepdiv.hosts.completions import as_json, trace_of
from stepdiv.hosts.replies import Choice, finish_reason_of, read_choices
from stepdiv.hosts.vllm_async import TracedEngine
from stepdiv.hosts.vllm_server import Middleware
from stepdiv.hosts.vllm_support import check_config, worker_settings

__all__ = [
    "Choice",
    "Middleware",
    "TracedEngine",
    "as_json",
    "check_config",
    "finish_reason_of",
    "prompt_of",
    "prompt_text",
    "read_choices",
    "settings_of",
    "trace_of",
    "worker_settings",
]
