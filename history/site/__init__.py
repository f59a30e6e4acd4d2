"""The static site of the history: a landing page, a view of each case, and asv's own pages."""
