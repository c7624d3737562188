"""The two themes, and what each tone looks like under the theme in force."""

from functools import cache

from rich.style import Style
from textual.color import Color
from textual.theme import Theme

from rigd_tui.ink import Palette

THEMES = (
    Theme(
        "dark",
        primary="#7aa2f7",
        secondary="#5fc9d8",
        accent="#7aa2f7",
        success="#7fd18b",
        warning="#f0be5e",
        error="#ff6b7a",
        foreground="#d5dae6",
        background="#12151c",
        surface="#1a1f2a",
        panel="#222938",
    ),
    Theme(
        "light",
        primary="#2457c5",
        secondary="#0a7285",
        accent="#2457c5",
        success="#1a7a37",
        warning="#945f00",
        error="#c4202f",
        foreground="#1f2430",
        background="#fbfbfd",
        surface="#f0f2f6",
        panel="#e1e6ef",
        dark=False,
    ),
)
WITHOUT_COLOUR = "ansi-dark"  # This theme of Textual's keeps the terminal's background.
_BOLD = Style(bold=True)


@cache
def palette(name: str) -> Palette:
    if not (theme := next((each for each in THEMES if each.name == name), None)):
        plain, dim, reverse = Style(), Style(dim=True), Style(reverse=True)
        return {
            **dict.fromkeys(("plain", "ok", "cool"), plain),
            **dict.fromkeys(("bold", "warn", "fail", "accent"), _BOLD),
            **dict.fromkeys(("dim", "faint"), dim),
            **dict.fromkeys(("alarm", "badge", "tab"), reverse),
        }
    return {
        "plain": Style(),
        "bold": _BOLD,
        "dim": Style(color=_between(theme.background, theme.foreground, 0.65)),
        "faint": Style(color=_between(theme.background, theme.foreground, 0.3)),
        "ok": Style(color=theme.success),
        "warn": Style(color=theme.warning),
        "fail": Style(color=theme.error, bold=True),
        "accent": Style(color=theme.primary, bold=True),
        "cool": Style(color=theme.secondary),
        "alarm": Style(color=theme.background, bgcolor=theme.error, bold=True),
        "badge": Style(color=theme.background, bgcolor=theme.warning, bold=True),
        "tab": Style(color=theme.background, bgcolor=theme.primary, bold=True),
    }


@cache
def row_style(name: str, kind: str) -> Style:
    """Returns a row's background for `cursor`, `resting` (a cursor without focus), `warn` or `fail`."""
    if not (theme := next((each for each in THEMES if each.name == name), None)):
        return Style(reverse=kind == "cursor" or None)
    colour, share = {
        "cursor": (theme.primary, 0.22),
        "resting": (theme.foreground, 0.08),
        "warn": (theme.warning, 0.14),
        "fail": (theme.error, 0.18),
    }[kind]
    return Style(bgcolor=_between(theme.background, colour, share))


def _between(first: str | None, second: str | None, share: float) -> str:
    assert first and second
    return Color.parse(first).blend(Color.parse(second), share).hex6
