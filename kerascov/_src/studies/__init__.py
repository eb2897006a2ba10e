"""The four papers' studies, with their networks and data."""
