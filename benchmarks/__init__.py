"""Timings of jhash beside its peers. Run all with `make bench`."""
