"""Telling a model's reasoning from its answer, in the text that it generated."""

import re

from teachercache.text.chat.messages import call_markup, split_think

# gpt-oss writes messages into channels: analysis is its reasoning, and one "to=" a function is a tool call.
_CHANNEL = re.compile(r"(.*?)<\|channel\|>(.*?)<\|message\|>(.*?)(?:<\|end\|>|\Z)", re.DOTALL)


def split_reasoning(text: str, prompt: str = "") -> tuple[str, str]:
    """The reasoning and the answer of a text with its special tokens. The prompt may have opened a <think> block."""
    if "<|message|>" in text and (messages := _CHANNEL.findall(text)):
        reasoning = list[str]()
        answer = list[str]()
        for before, channel, content in messages:
            if function := re.search(r"to=(?:functions\.)?([\w.-]+)", before + " " + channel):
                answer.append(call_markup(function[1], content))
            else:
                (reasoning if channel.startswith("analysis") else answer).append(content)
        return "\n".join(reasoning), "\n".join(answer)
    return split_think(text, opened=prompt.rstrip().endswith("<think>"))
