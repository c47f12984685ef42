"""Starts ``tensorwire-server``, or ``python -m tensorwire_server``."""

from tensorwire.interrupts import exit_on_interrupt


def start() -> None:
    with exit_on_interrupt("tensorwire-server"):
        from tensorwire_server.main import main
    main(prog_name="tensorwire-server")


if __name__ == "__main__":
    start()
