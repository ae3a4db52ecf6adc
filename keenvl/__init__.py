"""Vision-language models behind the ordinary transformers API."""
