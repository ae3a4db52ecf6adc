"""Plugging into transformers' Auto classes, pipeline and trainers, into PEFT and TRL, and into bundled code."""
