"""The prefill and its backward pass on Hopper. `planning.hopper` says for which layers.

A chunk has 64 rows: tokens times ranks. Queries, keys and values are kept transposed, so that a
thread holds both members of a rotary pair, or two channels, for neighbouring tokens and all ranks.
Rotations, sums over ranks and running sums over tokens then mostly stay within a thread.
"""
