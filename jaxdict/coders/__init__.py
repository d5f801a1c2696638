"""Coders: each finds sparse codes for signals over a given dictionary."""
