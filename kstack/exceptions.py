"""The errors that kstack raises."""

from collections.abc import Mapping


class KstackError(Exception):
    """A fault that is the user's to fix. The message names the cause and the cure."""


class MemberError(KstackError):
    """Some members failed, and the rest of their level finished."""

    #: By member name.
    causes: Mapping[str, str]
