"""Renders PDFs. The modules that need pypdfium2 or pypdf are imported when a PDF is opened."""

from keenvl.processing.media.pdf.reader import Pdf

__all__ = ["Pdf"]
