"""Who may call: the bearer token, TLS, and the rule for addresses beyond loopback."""

import ssl
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import grpc
from grpc_health.v1 import health

from tensorwire.errors import UnauthenticatedError
from tensorwire.wire.schema import METHODS
from tensorwire_server.rpc.addresses import Address
from tensorwire_server.rpc.stalls import set_status
from tensorwire_server.rpc.tokens import Tokens
from tensorwire_server.settings import Settings, StartupError

if TYPE_CHECKING:
    from tensorwire_server.rpc.metrics import Metrics

_NAMES = {method.path: method.name for method in METHODS.values()}


def check_exposure(address: Address, settings: Settings) -> None:
    is_guarded = settings.token or settings.tokens or settings.tls_client_ca
    if not (address.is_local or is_guarded or settings.allow_anonymous):
        raise StartupError(
            f"{address} is open to other machines. Require a token (TENSORWIRE_TOKEN, "
            "--token-file or --tokens) or client certificates (--tls-client-ca), or serve anyone "
            "with --allow-anonymous (TENSORWIRE_ALLOW_ANONYMOUS=1)"
        )


def credentials(settings: Settings) -> grpc.ServerCredentials | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    # gRPC reports a bad file only as a failure to bind.
    check = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        files = f"{cert} and {key} must be a PEM certificate and its unencrypted key"
        check.load_cert_chain(cert, key, password="")
        if client_ca:
            files = f"{client_ca} must hold PEM certificates"
            check.load_verify_locations(client_ca)
    except OSError as error:
        raise StartupError(f"{files}: {error}") from None
    return grpc.ssl_server_credentials(
        [(key.read_bytes(), cert.read_bytes())],
        root_certificates=client_ca.read_bytes() if client_ca else None,
        require_client_auth=client_ca is not None,
    )


class TokenCheck(grpc.ServerInterceptor):
    """Turns a call away on its headers, before any of its body is read. Only health is exempt."""

    def __init__(self, tokens: Tokens, metrics: "Metrics | None") -> None:
        self._tokens = tokens
        self._metrics = metrics

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        path = handler_call_details.method
        if not path.startswith(f"/{health.SERVICE_NAME}/"):
            try:
                self._tokens.caller(handler_call_details.invocation_metadata)
            except UnauthenticatedError as error:
                return self._refusal(path, str(error))
        return continuation(handler_call_details)

    def _refusal(self, path: str, problem: str) -> Any:
        if self._metrics:
            self._metrics.count(_NAMES.get(path, "other"), UnauthenticatedError.code)
            self._metrics.count_refusal(UnauthenticatedError.default_reason)

        def refuse(_: Any, context: Any) -> Iterator[bytes]:
            set_status(context, UnauthenticatedError(problem))
            return iter(())

        return grpc.stream_stream_rpc_method_handler(refuse)
