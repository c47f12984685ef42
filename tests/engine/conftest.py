from tests.support.rigged_fixtures import client, server, shared_server  # noqa: F401
