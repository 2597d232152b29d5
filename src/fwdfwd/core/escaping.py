"""Makes text safe to display."""

import re

# C0 and C1 controls but for tab and line feed, and those that reorder text.
CONTROL_CHARACTER = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    r"""Replace each character that a terminal would act on with an escape, such as \x1b."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
