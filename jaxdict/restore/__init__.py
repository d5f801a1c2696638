"""Restores whole images, sounds and videos, patch by patch."""
