"""``python -m tensorwire_server``."""

from tensorwire_server.main import main

main(prog_name="tensorwire-server")
