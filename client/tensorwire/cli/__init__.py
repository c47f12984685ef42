"""The ``tensorwire`` command."""

from tensorwire.interrupts import exit_on_interrupt


def main() -> int:
    with exit_on_interrupt("tensorwire"):
        from tensorwire.cli import app
    return app.main()
