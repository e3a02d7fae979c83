"""The driver that chooses run lengths and keeps compiled code between runs."""
