"""The `shunter` command."""
