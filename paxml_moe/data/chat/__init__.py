"""Renders chats with a tokenizer's Jinja template, and finds the replies in the result."""

from paxml_moe.data.chat.marks import SPECIAL, SpecialTokens
from paxml_moe.data.chat.template import ChatTemplate, Rendering

__all__ = ['SPECIAL', 'ChatTemplate', 'Rendering', 'SpecialTokens']
