"""Writing grammars in llguidance's Lark dialect."""

import json


def lark_literal(text: str) -> str:
    """Lark's strings are JSON's, except that DEL needs an escape too."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
