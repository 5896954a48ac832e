"""Tags, and the templates that make them."""

import enum
import hashlib
import re
import string
from collections.abc import Collection, Iterable, Mapping
from typing import Any


def digest(text: str) -> str:
    """Hash a key or tag for use in Redis. The result has a fixed size and reveals no text."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def digests(tags: Iterable[object]) -> tuple[str, ...]:
    found: dict[str, None] = {}
    for tag in tags:
        if not isinstance(tag, str):
            raise TypeError(f"a tag must be a string, not {tag!r}")
        found[digest(tag.strip())] = None
    return tuple(found)


def fields(setting: str, template: object) -> list[str]:
    """The replacement fields of a `str.format` template, such as `user.id` in "u:{user.id}"."""
    if not isinstance(template, str) or not template.strip():
        raise TypeError(f"{setting} takes templates such as 'user:{{user_id}}', not {template!r}")
    try:
        return [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise ValueError(f"{setting} has a bad template {template!r}: {error}") from None


def root_of(field: str) -> str:
    return re.split(r"[.\[]", field)[0]


def check_names(setting: str, template: str, names: Collection[str], where: str) -> None:
    for field in fields(setting, template):
        if root_of(field) not in names:
            known = ", ".join(names) or "none"
            raise ValueError(
                f"{setting} template {template!r} names {{{field}}}, which is no parameter of "
                f"{where}; it has {known}"
            )


class Templates:
    def __init__(self, templates: str | Iterable[str]) -> None:
        self.all = (templates,) if isinstance(templates, str) else tuple(templates)
        self._of_objects = {
            template: [root_of(x) for x in fields("tags", template) if root_of(x) != x]
            for template in self.all
        }

    def check(self, names: Collection[str], where: str) -> None:
        for template in self.all:
            check_names("tags", template, names, where)

    def fill(self, values: Mapping[str, Any]) -> tuple[str, ...]:
        """Fill in the templates, and return the digests of the tags.

        A template that reads an attribute or item of None makes no tag. An enum makes two tags: one
        from how it prints, and one from its value.
        """
        if not self.all:
            return ()
        plain = {k: v.value if isinstance(v, enum.Enum) else v for k, v in values.items()}
        return digests(
            template.format_map(each)
            for template, objects in self._of_objects.items()
            if all(values[name] is not None for name in objects)
            for each in (values, plain | {name: values[name] for name in objects})
        )
