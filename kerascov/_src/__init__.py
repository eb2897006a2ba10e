"""The implementation, in eleven rooms. docs/architecture.md describes them; none of their names is public."""
