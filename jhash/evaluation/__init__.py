"""Scoring a Hamming ranking."""
