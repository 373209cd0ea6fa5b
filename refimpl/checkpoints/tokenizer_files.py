"""A folder's tokenizer: tokenizer.json, and the tokens and templates that the files beside it add.

Where they disagree, the order of precedence is that of transformers.
"""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from refimpl.checkpoints.config import read_optional_json
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.support.errors import KVFlashError

SETTINGS, OLD_SPECIAL, OLD_ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
TOKENIZER_FILES = ["tokenizer.json", SETTINGS, OLD_SPECIAL, OLD_ADDED, *TEMPLATES.values()]
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Path, bos: int | None = None) -> Tokenizer:
    try:
        parsing = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise KVFlashError(f"{folder / 'tokenizer.json'} is damaged ({error}); download it again") from error
    settings = read_optional_json(folder / SETTINGS)
    try:
        if "added_tokens_decoder" in settings:
            listed = {int(id_): token for id_, token in settings["added_tokens_decoder"].items()}
        else:
            settings |= read_optional_json(folder / OLD_SPECIAL)
            known = {token.content for token in parsing.get_added_tokens_decoder().values()}
            old = read_optional_json(folder / OLD_ADDED)
            listed = {id_: {"content": name} for name, id_ in old.items() if name not in known}
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        names = {name: token for name, token in settings.items() if name.endswith("_token")}
        names |= extra if isinstance(extra, dict) else {}
        named_tokens = {name: _spelling(token) for name, token in names.items() if isinstance(token, str | dict)}
        unnamed = [] if isinstance(extra, dict) else list(map(_spelling, extra))
        _add_tokens(parsing, listed, set(named_tokens.values()), set(unnamed))
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise KVFlashError(f"the added tokens in {folder} are not as transformers lists them ({error})") from error
    templates = _read_templates(folder, settings)
    return Tokenizer(parsing, named_tokens, templates.get("default"), bos, templates.get("tool_use"))


def _add_tokens(parsing: tokenizers.Tokenizer, listed: dict[int, Any], named: set[str], unnamed: set[str]) -> None:
    """Add the `listed` tokens. A `named` one is always special, and an `unnamed` one unless it has flags of its own."""
    own = parsing.get_added_tokens_decoder().values()
    before = {token.content: {flag: getattr(token, flag) for flag in FLAGS} for token in own}
    in_order = {token["content"]: id_ for id_, token in sorted(listed.items())}
    new = {name: id_ for name, id_ in in_order.items() if parsing.token_to_id(name) is None}
    wanted = before | {name: {f: listed[id_][f] for f in FLAGS if f in listed[id_]} for name, id_ in in_order.items()}
    for name in named | {name for name in unnamed if not wanted.get(name)}:
        if name in wanted or (name and parsing.token_to_id(name) is not None):  # otherwise it has no embedding
            wanted[name] = wanted.get(name, {}) | {"special": True}
    parsing.add_tokens([AddedToken(name, **flags) for name, flags in wanted.items() if flags != before.get(name)])
    for name, id_ in new.items():
        if parsing.token_to_id(name) != id_:
            raise ValueError(f"{name} has id {id_}, and the next that tokenizer.json leaves free is another")


def _spelling(token: str | dict[str, Any]) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _read_templates(folder: Path, settings: dict[str, Any]) -> dict[Any, Any]:
    """By name: from files of their own if there are any, and otherwise from the settings."""
    paths = {name: folder / file for name, file in TEMPLATES.items() if (folder / file).is_file()}
    try:
        templates: dict[str, Any] = {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
    except (OSError, UnicodeDecodeError) as error:
        raise KVFlashError(f"a chat_template.jinja in {folder} is damaged ({error}); download it again") from error
    if templates:
        return templates
    given = settings.get("chat_template")
    if isinstance(given, list):
        given = {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
    templates = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(template, str | None) for template in templates.values()):
        raise KVFlashError(f"chat_template in {folder / SETTINGS} must be a string")
    return templates
