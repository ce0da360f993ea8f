"""The layout of `doctor`'s report."""


def print_row(name: str, value: str) -> None:
    print(f"  {name:<20}{value}", flush=True)


def print_section(title: str, rows: dict[str, str]) -> None:
    print(title)
    for name, value in rows.items():
        print_row(name, value)
    print(flush=True)
