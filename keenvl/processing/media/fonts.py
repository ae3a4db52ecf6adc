"""The font that keenvl installs, which a bundle may lack."""

from pathlib import Path


def installed_font() -> Path | None:
    try:
        import font_roboto
    except ImportError:
        return None
    return Path(font_roboto.Roboto)
