"""Finds an installed font that has given characters."""

import os
import re
import sys
from collections.abc import Collection
from pathlib import Path

from PIL import ImageFont

from keenvl.processing.media.fonts import installed_font

STYLED = re.compile(r"bold|italic|oblique|light|thin|black|medium|condensed|mono", re.IGNORECASE)
SUFFIXES = (".ttf", ".ttc", ".otf", ".otc")
NO_CHARACTER = "\U0010ffff"


def font_folders() -> list[Path]:
    """PDFium on Linux looks only in the folders that need root."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  Unlike `Path.home`, it does not raise for a user with none.
    return [
        Path(os.environ.get("XDG_DATA_HOME") or home / ".local/share") / "fonts",
        home / ".fonts",
        home / "Library/Fonts",
        Path(sys.prefix) / "fonts",  # conda's
        Path("/usr/local/share/fonts"),
        Path("/usr/share/fonts"),
        Path("/System/Library/Fonts"),
        Path(os.environ.get("WINDIR", "C:/Windows")) / "Fonts",
    ]


class Typefaces:
    """Remembers what it has tried, since every page of a document asks much the same."""

    def __init__(self) -> None:
        self._has: dict[Path, dict[str, bool]] | None = None

    def best_for(self, characters: Collection[str]) -> tuple[Path | None, set[str]]:
        """The font with the most of `characters`, and those that it lacks."""
        if self._has is None:
            self._has = {path: {} for path in _font_files()}
        best, fewest = None, set(characters)
        for path, known in self._has.items():
            # A font with none of a few of the missing ones is for another script, and trying them all is slow.
            probes = sorted(fewest)[:: len(fewest) // 8 + 1]
            if len(_lacking(path, probes, known)) < len(probes):
                lacking = _lacking(path, characters, known)
                if len(lacking) < len(fewest):
                    best, fewest = path, lacking
        return best, fewest


def _font_files() -> list[Path]:
    """Plain styles first, and of those the largest, which tend to have the most characters."""
    # `os.walk` passes over what it may not read, as a container's user may not read the home folder.
    found = (Path(parent, name) for folder in font_folders() for parent, _, names in os.walk(folder) for name in names)
    paths = [path for path in found if path.suffix.lower() in SUFFIXES and os.access(path, os.R_OK)]
    paths.sort(key=lambda path: (bool(STYLED.search(path.name)), -path.stat().st_size, path))
    # Ours goes first, so that Latin, Greek and Cyrillic look the same everywhere.
    return [*filter(None, [installed_font()]), *paths]


def _lacking(path: Path, characters: Collection[str], known: dict[str, bool]) -> set[str]:
    if new := [character for character in characters if character not in known]:
        try:
            font = ImageFont.FreeTypeFont(path, 16, layout_engine=ImageFont.Layout.BASIC)
            stand_in = bytes(font.getmask(NO_CHARACTER))
            known |= {character: bytes(font.getmask(character)) != stand_in for character in new}
        except OSError:  # It is damaged, unreadable, or has only bitmaps of another size.
            known |= dict.fromkeys(new, False)
    return {character for character in characters if not known[character]}
