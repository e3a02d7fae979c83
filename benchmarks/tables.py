"""Markdown tables, printed a row at a time."""


def print_cells(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles):
    print()
    print_cells(*titles)
    print_cells(*["---"] * len(titles))
