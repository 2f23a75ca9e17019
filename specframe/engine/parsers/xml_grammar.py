"""The grammar of a call in the XML form. Its strings are bare, so `%json` cannot match them."""

import re
from collections.abc import Mapping

from specframe.core.lark import lark_literal
from specframe.core.tools import Tool
from specframe.engine.parsers.schemas import (
    Schema,
    alternatives,
    json_rule,
    properties_of,
    relocated,
    required_names,
)
from specframe.errors import SpecframeError

_END = r'"\n</parameter>\n"'
# The form has no escapes, so a string cannot hold its tags.
_BARE_TEXT = r"BARE_TEXT: /(?s:.*)/ & ~/(?s:.*)(<parameter=|<\/parameter>|<\/function>)(?s:.*)/"
_ROOT = "#/$defs/parameters"


def xml_body_grammar(tools: Mapping[str, Tool], *, is_strict: bool) -> str:
    """Parameters come in the schema's order, as the members of a JSON object do."""
    rules = [_BARE_TEXT]
    functions = []
    for tool in tools.values():
        root = tool.parameters
        for variant in alternatives(root, root):
            required = required_names(variant)
            parts = [lark_literal(f"<function={tool.name}>\n")]
            for key, schema in properties_of(variant).items():
                if re.search("[>\n]", key):
                    cause = f"the XML form cannot write the parameter {key!r} of {tool.name}"
                    raise SpecframeError(cause, param="tools")
                tag = lark_literal(f"<parameter={key}>\n")
                value = _add_value_rules(rules, schema, root, is_strict=is_strict)
                parts.append(f"({tag} {value})" + ("" if key in required else "?"))
            functions.append(" ".join([*parts, '"</function>"']))
    return "\n".join(["body: " + " | ".join(functions), *rules])


def _add_value_rules(rules: list[str], schema: object, root: Schema, *, is_strict: bool) -> str:
    """Returns the expression for a value and its closing tag."""
    variants = alternatives(schema, root)
    strings = [each for each in variants if each.get("type", "string") == "string"]
    others = [each for each in variants if each.get("type", "string") != "string"]
    choices = []
    for string in strings:
        name = f"STRING_{len(rules)}"
        # One lexeme with the tag, since the greedy lexer would read the tag's start as text.
        rules.append(f"{name}: ({_string_terminal(string)}) {_END}")
        choices.append(name)
    if others or not strings:
        name = f"json_{len(rules)}"
        document = {"anyOf": others if strings else [schema]}
        document = relocated(document, _ROOT) | {"$defs": {"parameters": relocated(root, _ROOT)}}
        rules.append(f"{name}: {json_rule(document, is_strict=is_strict)}")
        choices.append(f"{name} {_END}")
    return f"({' | '.join(choices)})"


def _string_terminal(schema: Schema) -> str:
    if isinstance(schema.get("enum"), list):
        return " | ".join(map(lark_literal, schema["enum"]))
    terms = ["BARE_TEXT"]
    if "minLength" in schema or "maxLength" in schema:
        shortest = schema.get("minLength", 0)
        longest = schema.get("maxLength", "")
        if type(shortest) is not int or (longest != "" and type(longest) is not int):
            raise SpecframeError("minLength and maxLength must be integers", param="tools")
        terms.append(f"/(?s:.{{{shortest},{longest}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        terms.append(_search_regex(pattern))
    return " & ".join(terms)


def _search_regex(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, and a Lark regex matches all."""
    atoms = re.findall(r"\\.|.", pattern, re.DOTALL)
    before = "" if atoms[:1] == ["^"] else "(?s:.*)"
    after = "" if atoms[-1:] == ["$"] else "(?s:.*)"
    escapes = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    inner = atoms[0 if before else 1 : None if after else -1]
    return f"/{before}(?:{''.join(escapes.get(atom, atom) for atom in inner)}){after}/"
