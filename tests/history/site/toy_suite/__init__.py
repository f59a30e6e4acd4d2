"""A suite that is only ever discovered. The tests make up its results."""
