"""A font that has the letters of a class name."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@lru_cache(256)
def font_for(text: str, size: int) -> Font | None:
    """None if this machine has no such font."""
    if text.isascii():
        return _sized(None, size)
    return _sized(path, size) if (path := _file_with(text)) else None


@lru_cache(64)
def _sized(path: str | None, size: int) -> Font:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@lru_cache(1024)
def _file_with(text: str) -> str | None:
    """Matplotlib brings a font for most alphabets. Chinese, Japanese and Korean need one of the system's."""
    from matplotlib import font_manager, ft2font, get_data_path

    for path in (str(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf")), *sorted(font_manager.findSystemFonts())):
        with suppress(RuntimeError, OSError):
            font = ft2font.FT2Font(path)
            if font.scalable and all(font.get_char_index(ord(letter)) for letter in text):
                return path
    return None
