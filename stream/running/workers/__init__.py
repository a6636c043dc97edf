"""Runs the steps between reading and packing in other processes, with the same results in the same order."""
