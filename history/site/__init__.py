"""asv's site, made to work offline, behind a landing page."""
