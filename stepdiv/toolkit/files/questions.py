"""What a trace was asked, as a reader would quote it."""

import json
import re

from stepdiv.core.trace import Trace
from stepdiv.core.trace.request_settings import QUESTION_START
from stepdiv.hosts import prompt_text
from stepdiv.toolkit.files.fields import as_messages

# In a chat as `prompt_text` writes it, the user's last turn. A tool's turns may follow it.
_LAST_USER_TURN = re.compile(
    r".*^(?:user|human): (.*?)(?=^(?:assistant|tool|system|developer): |\Z)",
    re.DOTALL | re.MULTILINE,
)
_OPENS_A_CHAT = ("system: ", "developer: ", "user: ", "human: ")


def _chat_text(question: object) -> str | None:
    """None if it is not a list of messages."""
    try:
        messages = as_messages(question)
    except ValueError:  # as with an image, which `prompt_text` can still name
        messages = question if isinstance(question, list) else None
    if messages and all(isinstance(each, dict) and "role" in each for each in messages):
        return prompt_text(messages)
    return None


def _last_user_turn(chat: str) -> str:
    return match[1].strip() if (match := _LAST_USER_TURN.match(chat)) else chat


def question_and_chat(trace: Trace) -> tuple[str, str]:
    """
    Its question; and, where that is only the last message of a chat, the whole chat.

    A trace with no question in its meta was asked its prompt.
    """
    question = trace.meta.get("question")
    if chat := _chat_text(question):
        return _last_user_turn(chat), trace.prompt or chat
    if question and question != trace.prompt:
        is_text = isinstance(question, str)
        return question if is_text else json.dumps(question, ensure_ascii=False, default=str), ""
    if start := trace.settings.get(QUESTION_START):
        # Without its special tokens, a template's opening of the reply is the bare role.
        asked = re.sub(r"\n(?:assistant|model)\s*\Z", "", trace.prompt[start:]).strip()
        return asked or trace.prompt, trace.prompt
    if trace.prompt.startswith(_OPENS_A_CHAT):
        return _last_user_turn(trace.prompt), trace.prompt
    return trace.prompt, ""
