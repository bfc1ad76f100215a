"""A text's tokens, as the model was trained to see them: after its start tokens, and chats in its template."""

from collections.abc import Iterator
from typing import Any

from fp8q._errors import UsageError
from fp8q._inference.text.jsonl import Conversation
from fp8q._inference.text.text_file import TextFile
from fp8q._inference.transformers_extra import first_line

# Some templates print today's date. A fixed one gives the same tokens on every day, so that a run can resume.
_FIXED_DATE = "{% macro strftime_now(format) %}January 1, 2025{% endmacro %}"
_TWO_EXCHANGES = [{"role": role, "content": "a"} for role in ("user", "assistant", "user", "assistant")]


def start_tokens(tokenizer: Any) -> list[int]:
    """What the model expects before every text, such as a BOS or GLM's [gMASK]<sop>. Many models expect nothing."""
    bare, marked = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    added = next((at for at in range(len(marked)) if marked[at : at + len(bare)] == bare), 0)
    return marked[:added] or _start_from_template(tokenizer)


def text_tokens(text: TextFile, tokenizer: Any) -> Iterator[list[int]]:
    """The tokens of each piece of the text. Start tokens that open a piece are dropped: each window adds them."""
    start = start_tokens(tokenizer)
    for piece in text.pieces():
        tokens = _encode(_render(piece, tokenizer) if isinstance(piece, Conversation) else piece, tokenizer)
        while start and tokens[: len(start)] == start:
            del tokens[: len(start)]
        yield tokens


def _start_from_template(tokenizer: Any) -> list[int]:
    """The BOS, where only the chat template adds it. One that opens every turn, as in ChatML, is no start token."""
    try:
        tokens = _encode(_render(Conversation("", _TWO_EXCHANGES, None), tokenizer), tokenizer)
    except UsageError:
        return []
    bos = tokenizer.bos_token_id
    return [bos] if tokens[:1] == [bos] and tokens.count(bos) == 1 else []


def _render(conversation: Conversation, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise UsageError(
            f'{conversation.place}: it has "messages", but the model has no chat template. '
            'Pass plain text, or JSONL with "text" in each line.'
        )
    try:
        template = _FIXED_DATE + tokenizer.get_chat_template(tools=conversation.tools)
        return tokenizer.apply_chat_template(
            conversation.messages, tools=conversation.tools, chat_template=template, tokenize=False
        )
    except Exception as error:  # a template may raise anything
        raise UsageError(
            f"{conversation.place}: the model's chat template refuses these messages ({first_line(error)}). "
            "Correct the line or remove it."
        ) from error


def _encode(text: str, tokenizer: Any) -> list[int]:
    # JSON can escape half of a surrogate pair, which tokenizers reject.
    return tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False)
