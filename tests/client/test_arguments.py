"""What a tensor argument may be, and how bad arguments are refused before anything is sent."""

import inspect
import typing
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import tensorwire
from tensorwire import InvalidArgumentError
from tensorwire.arguments import WIRE_TYPES
from tests.release import program


@pytest.fixture(scope="module", params=["embedded", "local"])
def client(request):
    """No kernel matters here, so none is compiled."""
    with getattr(tensorwire, request.param)(backend="numpy") as client:
        yield client


@pytest.fixture
def echo(client):
    """Sends a tensor to the server and back."""
    return lambda tensor: client.get(client.put("echo", tensor))


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype.newbyteorder("=")
    assert actual.flags.writeable
    assert actual.flags.c_contiguous
    np.testing.assert_array_equal(actual, expected, strict=False)
    assert actual.shape == expected.shape


@pytest.mark.parametrize("dtype", WIRE_TYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (5, 7), (1100, 1001), (1,) * 32])
def test_every_type_and_size_makes_the_round_trip(echo, rng, dtype, shape):
    array = np.asarray(rng.integers(0, 100, shape)).astype(dtype)
    assert_same(echo(array), array)


LAYOUTS = {
    "transposed": lambda a: a.T,
    "stepped": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "column": lambda a: a.reshape(-1, 2)[:, 0],
    "big-endian": lambda a: a.astype(">f8"),
    "big-endian, stepped": lambda a: a.astype(">f8")[:, ::2],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [6, 2000], ids=["one message", "streamed"])
def test_any_layout(echo, rng, layout, rows):
    array = LAYOUTS[layout](rng.standard_normal((rows, 500)))
    assert_same(echo(array), array)


def test_lists_memory_maps_and_dlpack(echo, tmp_path):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save(tmp_path / "a.npy", array)

    class OnlyDLPack:
        def __dlpack__(self, **options):
            return array.__dlpack__(**options)

        def __dlpack_device__(self):
            return array.__dlpack_device__()

    assert_same(echo(np.load(tmp_path / "a.npy", mmap_mode="r")), array)
    assert_same(echo(OnlyDLPack()), array)
    assert_same(echo(array.tolist()), array.astype(np.float64))


def test_nan_payloads_and_negative_zero_survive(echo):
    bits = np.array([0x7FC00001, 0xFFC12345, 0x80000000, 1], np.uint32)
    np.testing.assert_array_equal(echo(bits.view(np.float32)).view(np.uint32), bits)


ROWS = np.ones((2, 4))
REFUSALS = [
    (lambda c: c.cos_sim(ROWS * 1j, ROWS), "cos_sim: x must hold .* got complex128"),
    (lambda c: c.cos_sim(ROWS, ["a", "b"]), "cos_sim: y must hold .* got <U1"),
    (lambda c: c.cos_sim(ROWS, [{}]), "cos_sim: y must hold .* got objects, such as {}"),
    (lambda c: c.max_abs([1, None]), "max_abs: x must hold .* got objects, such as None"),
    (lambda c: c.max_abs([1, 2**70]), "max_abs: x .* such as 1180591620717411303424"),
    (lambda c: c.max_abs(ROWS.astype(object)), "max_abs: x .* got numbers held as objects"),
    (lambda c: c.max_abs(scipy.sparse.csr_matrix(ROWS)), "x .* got a sparse csr_matrix.*toarray"),
    (lambda c: c.knn(ROWS, ROWS, 1, exclude={1}), "knn: exclude .* got a set, which has no order"),
    (lambda c: c.put("a", Path("a.npy")), "put: tensor .* got the path 'a.npy'; read the file"),
    (lambda c: c.max_abs(n for n in [1]), "max_abs: x .* got the generator"),
    (lambda c: c.knn(ROWS, ROWS, True), "knn: k must be a 64-bit integer, got True"),
    (lambda c: c.radius_search(ROWS, ROWS, False), "radius must be a number, got False"),
    (lambda c: c.matmul(ROWS, ROWS, transpose_x=-1), "transpose_x must be True or False, got -1"),
    (lambda c: c.transpose(ROWS, axes={1, 0}), "transpose: axes must be a list of integers"),
    (lambda c: c.bit_code_sub(tensorwire.SimpleCode([0], None), ROWS), "num_classes .* got None"),
    (lambda c: c.put("a", ROWS, progress=True), "put: progress must be a function.* got True"),
    (lambda c: c.get("a", progress=True), "get: progress must be a function.* got True"),
    (lambda c: c.info(timeout="3"), "info: timeout must be 0 or more seconds, got '3'"),
    (lambda c: c.info(timeout=True), "info: timeout must be 0 or more seconds, got True"),
    (lambda c: c.cos_sim([[1], [1, 2]], ROWS), "cos_sim: x cannot be read as a tensor"),
    (lambda c: c.cos_sim(np.ma.masked_equal(ROWS, 1), ROWS), "cos_sim: x has masked entries"),
    (lambda c: c.cos_sim(None, ROWS), "cos_sim: x is required"),
    (lambda c: c.cdist(ROWS, ROWS, metric="l7"), "cdist: metric must be one of .* got 'l7'"),
    (lambda c: c.cdist(ROWS, ROWS, metric="euclidean", p=1), "cdist: p goes only with"),
    (lambda c: c.cdist(ROWS, ROWS, p="two"), "cdist: p must be a number, got 'two'"),
    (lambda c: c.cdist(ROWS, ROWS, compute_mode=3), "cdist: compute_mode .* got 3"),
    (lambda c: c.knn(ROWS, ROWS, 1.5), "knn: k must be a 64-bit integer, got 1.5"),
    (lambda c: c.knn(ROWS, ROWS, 0), "knn: k .* got 0"),
    (lambda c: c.cos_sim_grad(ROWS, ROWS, [1, 1], wrt="z"), "wrt must be one of x, y, got 'z'"),
    (lambda c: c.transpose(ROWS, axes=[0.5, 1]), "transpose: axes must be a list of integers"),
    (lambda c: c.transpose(ROWS, axes=()), r"transpose: axes .* got \(\)"),
    (lambda c: c.bit_code_sub([1], ROWS), "bit_code_sub: code must be a SimpleCode.* got list"),
    (lambda c: c.put(7, ROWS), "put: name must be text, got 7"),
    (lambda c: c.put("../up", ROWS), "put: a tensor's name must be .* got '../up'"),
    (lambda c: c.get("x" * 100_000), "get: a tensor's name must be"),
    (lambda c: c.info(timeout=-1), "info: timeout must be 0 or more seconds, got -1"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[m for _, m in REFUSALS])
def test_refusal_names_the_op_the_argument_and_the_value(client, call, message):
    with pytest.raises(InvalidArgumentError, match=message) as refusal:
        call(client)
    assert isinstance(refusal.value, ValueError)


VALID_CALLS = {op: arguments for op, (arguments, _) in program.ops(4).items()} | {
    **dict.fromkeys(["put", "append"], ("rows", ROWS)),
    **dict.fromkeys(["set_rows", "add_to_rows"], ("rows", [0, 1], ROWS)),
    **dict.fromkeys(["get", "stat", "delete"], ("rows",)),
    **dict.fromkeys(["take", "topk"], (ROWS, 1)),
    "matmul": (ROWS, np.transpose(ROWS)),
    "reduce": (ROWS, "sum"),
    "combine": (ROWS, ROWS, "add"),
    "reshape": (ROWS, -1),
    "cast": (ROWS, "int8"),
}


@pytest.mark.parametrize("op", VALID_CALLS)
def test_none_is_an_option_s_default_and_is_otherwise_refused(client, op):
    def outcome(**changed):
        client.put("rows", ROWS)
        result = method(**valid | changed)
        return repr(client.get("rows") if op == "add_to_rows" else result)

    method = getattr(client, op)
    signature = inspect.signature(method)
    valid = signature.bind(*VALID_CALLS[op]).arguments
    for name, hint in typing.get_type_hints(method).items():
        if name == "return" or type(None) in typing.get_args(hint):
            continue
        keyword_only = signature.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
        if keyword_only and name not in ("axis", "metric"):
            assert outcome(**{name: None}) == outcome(), name
            continue
        field = "num_classes" if name == "tree" else name
        with pytest.raises(InvalidArgumentError, match=f"{op}: {field} "):
            outcome(**{name: None})
        pipeline = client.pipeline()
        with pytest.raises(InvalidArgumentError, match=rf"{op}\)?: {field} "):
            pipeline.run(getattr(pipeline, op)(**valid | {name: None}))


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"address": address}, "address must be text such as 'localhost:50051'")
            for address in (50051, "50051", ("localhost", 1), b"localhost:1", None, "", [])
        ),
        ({"address": "http://localhost:1"}, "address must be .* got 'http://localhost:1'"),
        ({"timeout": "3"}, "timeout must be 0 or more seconds, got '3'"),
        ({"token": b"secret"}, "token must be text, got bytes$"),
        ({"tls": tensorwire.TLS(ca=1)}, "ca must be a path or bytes, got int"),
        ({"tls": tensorwire.TLS(ca="-----BEGIN SECRET")}, "got PEM text; encode it$"),
    ],
)
def test_a_client_refuses_bad_options_when_it_is_made(kind, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        getattr(tensorwire, kind)(**{"address": "127.0.0.1:1"} | options)


def test_numpy_scalars_and_any_k_will_do(client):
    corpus = np.arange(3.0)[:, None]
    assert client.knn([0.0], corpus, np.int32(2), p=np.float32(1)).indices.tolist() == [0, 1]
    assert client.knn([0.0], corpus, 10**30).indices.tolist() == [0, 1, 2]
    assert client.quantize([1.0], dtype=np.int8).codes.dtype == np.int8


def test_missing_name(client):
    with pytest.raises(tensorwire.NotFoundError, match="knn: no tensor is stored as 'nothing'"):
        client.knn(ROWS, "nothing", 1)


@pytest.mark.parametrize("tls", ["ca.pem", b"-----BEGIN CERTIFICATE-----", 1])
def test_an_authority_given_as_tls_is_not_taken_for_the_systems_roots(tls):
    with pytest.raises(tensorwire.InvalidArgumentError, match=r"TLS\(ca=PATH\)"):
        tensorwire.Client("127.0.0.1:1", tls=tls)


def test_a_certificate_that_is_not_pem_is_named(tmp_path):
    (path := tmp_path / "ca.der").write_bytes(b"\x30\x82")
    with pytest.raises(tensorwire.InvalidArgumentError, match=r"ca must be PEM.*ca\.der"):
        tensorwire.Client("127.0.0.1:1", tls=tensorwire.TLS(ca=path))
