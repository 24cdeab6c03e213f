"""The file of a saved fit. docs/saving.md describes its format."""
