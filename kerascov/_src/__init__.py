"""The implementation, in eleven rooms. docs/development.md describes them; none of their names is public."""
