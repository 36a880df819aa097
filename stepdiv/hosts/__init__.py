"""
Adapters that make traces from the libraries and the servers that run models.

Those for transformers take seconds to import, so `stepdiv` exports them lazily.
"""

from stepdiv.hosts.chat_requests import prompt_of, prompt_text, settings_of
from stepdiv.hosts.chunks import event_data
from stepdiv.hosts.completions import as_json, trace_of, traces_of
from stepdiv.hosts.failures import ServerFailure
from stepdiv.hosts.replies import is_reply, open_choices, read_choices
from stepdiv.hosts.reply_choice import Choice, finish_reason_of
from stepdiv.hosts.vllm_async import TracedEngine
from stepdiv.hosts.vllm_server import Middleware
from stepdiv.hosts.vllm_support import check_config, worker_settings

__all__ = [
    "Choice",
    "Middleware",
    "ServerFailure",
    "TracedEngine",
    "as_json",
    "check_config",
    "event_data",
    "finish_reason_of",
    "is_reply",
    "open_choices",
    "prompt_of",
    "prompt_text",
    "read_choices",
    "settings_of",
    "trace_of",
    "traces_of",
    "worker_settings",
]
