"""Exact search of packed codes by Hamming distance."""
