"""Showing text that came from a user or a file."""

import os
import re
import shlex

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def spelled_out(text: str) -> str:
    """With control characters as escapes, so that they move nothing and hide nothing."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def shell_word(word: str) -> str:
    """For bash or zsh, on one line and with nothing invisible."""
    if word == spelled_out(word) and not {"\n", "\t"} & set(word):
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
