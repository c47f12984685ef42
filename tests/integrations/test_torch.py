"""`tensorwire.torch`, against a real server."""

import importlib

import numpy as np
import pytest

import tensorwire

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    """Imported late, since `make test` collects this file without PyTorch."""
    module = importlib.import_module("torch")
    importlib.import_module("tensorwire.torch")
    return module


@pytest.fixture
def leaves(torch, rng):
    return lambda *shapes: [
        torch.tensor(rng.standard_normal(s), requires_grad=True) for s in shapes
    ]


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        ("cos_sim", [(4, 5), (4, 5)], {}),
        ("cos_sim", [(2, 3, 5), (5,)], {"min_squared_norm": 0}),
        ("cross", [(3, 4), (3, 4)], {}),
        ("cross", [(3, 2, 3), (3, 2, 3)], {"axis": -1}),
        *(("cdist", [(2, 3, 4), (5, 4)], {"p": p}) for p in (0.5, 1, 2, 3, float("inf"))),
        *(("cdist", [(3, 4), (5, 4)], {"metric": m}) for m in ("sqeuclidean", "cosine", "neg_dot")),
    ],
)
def test_gradcheck(client, torch, leaves, op, shapes, options):
    function = getattr(tensorwire.torch, op)
    assert torch.autograd.gradcheck(lambda x, y: function(client, x, y, **options), leaves(*shapes))


@pytest.mark.parametrize("bias", [[], [(5,)], [(5, 1)], [(1, 5)]])
def test_hsigmoid_gradcheck_and_sparse_gradients(client, torch, leaves, bias):
    code = tensorwire.SimpleCode(torch.tensor([0, 5, 5, 1]), 6)
    inputs = leaves((4, 3), (5, 3), *bias)

    def loss(x, *parameters, sparse=False):
        return tensorwire.torch.hsigmoid_loss(client, x, code, *parameters, sparse=sparse)

    assert torch.autograd.gradcheck(loss, inputs)
    dense = torch.autograd.grad(loss(*inputs).sum(), inputs)
    sparse = torch.autograd.grad(loss(*inputs, sparse=True).sum(), inputs)
    assert [grad.is_sparse for grad in sparse] == [False] + [True] * (len(inputs) - 1)
    for ours, expected in zip(sparse, dense, strict=True):
        torch.testing.assert_close(ours.to_dense(), expected)


def test_a_sparse_bias_of_one_row_when_one_node_is_touched(client, torch):
    x, weight, bias = torch.zeros(1, 2), torch.zeros(2, 2), torch.zeros(1, 2, requires_grad=True)
    code = tensorwire.SimpleCode([0], 3)
    tensorwire.torch.hsigmoid_loss(client, x, code, weight, bias, sparse=True).backward()
    assert bias.grad.to_dense().tolist() == [[-0.5, 0]]


def test_stored_and_plain_arguments_are_constants(client, torch, leaves):
    x, y = leaves((3, 4), (5, 4))
    expected = torch.autograd.grad(torch.cdist(x, y).sum(), (x, y))
    stored = client.put("torch-y", y)
    tensorwire.torch.cdist(client, x, stored).sum().backward()
    tensorwire.torch.cdist(client, x.detach().numpy(), y).sum().backward()
    torch.testing.assert_close((x.grad, y.grad), expected)
    code = tensorwire.SimpleCode([0, 3, 5], 6)
    assert torch.autograd.gradcheck(
        lambda x: tensorwire.torch.hsigmoid_loss(client, x, code, stored), [x]
    )
    client.delete(stored)


def nearest(client, x, y, k=2, **options):
    return tensorwire.torch.knn(client, x, y, k, **options)[0]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        *(([(3, 4), (5, 4)], {"p": p}) for p in (0.5, 1, 2, 3, float("inf"))),
        *(([(3, 4), (5, 4)], {"metric": m}) for m in ("sqeuclidean", "cosine", "neg_dot")),
        ([(3,), (5, 3)], {"k": 9}),
        ([(2, 3, 2), (2, 4, 2)], {}),
        ([(2, 3, 2), (2, 4, 2)], {"lengths": [4, 2]}),
        ([(4, 2)], {}),
        ([(2, 4, 2)], {}),
    ],
)
def test_knn_gradcheck(client, torch, leaves, shapes, options):
    def distances(*tensors):
        return nearest(client, *(None, *tensors)[-2:], **options)

    assert torch.autograd.gradcheck(distances, leaves(*shapes), fast_mode=True)


def test_knn_of_padded_clouds_follows_cdist_of_each_cloud(client, torch, leaves):
    x, y = leaves((3, 4, 2), (3, 5, 2))
    counts, lengths = [4, 2, 3], torch.tensor([5, 1, 0])
    real_x, real_y = (
        torch.arange(n) < torch.as_tensor(c)[:, None] for n, c in ((4, counts), (5, lengths))
    )
    padded = [t.where(real[..., None], torch.nan) for t, real in ((x, real_x), (y, real_y))]
    distances, indices = tensorwire.torch.knn(client, *padded, 2, lengths=lengths)
    expected = [
        torch.cdist(x[b, : counts[b]], y[b, : lengths[b]]).sort().values[:, :2] for b in range(3)
    ]
    torch.testing.assert_close(distances[0], expected[0])
    assert (indices.dtype, indices[1, 0].tolist()) == (torch.int64, [0, 5])
    indices.zero_()  # The caller's own copy.
    torch.testing.assert_close(
        torch.autograd.grad(distances[real_x].sum(), (x, y)),
        torch.autograd.grad(sum(each.sum() for each in expected), (x, y)),
    )


@pytest.mark.parametrize("shapes", [[(0, 3), (4, 3)], [(2, 3), (0, 3)], [(2, 0), (4, 0)]])
def test_knn_of_nothing_has_gradients_of_zero(client, torch, leaves, shapes):
    inputs = leaves(*shapes)
    gradients = torch.autograd.grad(nearest(client, *inputs).sum(), inputs)
    torch.testing.assert_close(gradients, tuple(map(torch.zeros_like, inputs)))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_knn_takes_constants(client, torch, leaves, batch):
    x, y = leaves((*batch, 3, 4), (*batch, 5, 4))
    expected = torch.autograd.grad(torch.cdist(x, y).sort().values[..., :2].sum(), (x, y))
    nearest(client, x, client.put("torch-y", y).name).sum().backward()
    nearest(client, x.tolist(), y).sum().backward()
    torch.testing.assert_close((x.grad, y.grad), expected)


def test_knn_needs_no_matrix_of_all_pairs(torch, leaves):
    """That matrix would take 288 MB."""
    x, y = leaves((6000, 2), (6000, 2))
    with tensorwire.local(memory_limit="64MiB") as client:
        distances, indices = tensorwire.torch.knn(client, x, y, 1, metric="sqeuclidean")
        ours = torch.autograd.grad(distances.sum(), (x, y))
    expected = torch.autograd.grad((x - y[indices[:, 0]]).square().sum(), (x, y))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("op", ["cdist", "cos_sim", "cross", "hsigmoid_loss", "knn"])
@pytest.mark.parametrize("square", [False, True], ids=["constant grad", "grad in the graph"])
def test_create_graph_gives_first_derivatives_and_refuses_second(client, torch, leaves, op, square):
    x, y = leaves((2, 3), (2, 3))
    code = [tensorwire.SimpleCode([0, 2], 3)] if op == "hsigmoid_loss" else []
    function = nearest if op == "knn" else getattr(tensorwire.torch, op)
    loss = (function(client, x, *code, y) ** (1 + square)).sum()
    expected = torch.autograd.grad(loss, (x, y), retain_graph=True)
    first = torch.autograd.grad(loss, (x, y), create_graph=True)
    torch.testing.assert_close(first, expected, rtol=0, atol=0)
    for gradient in first:
        for leaf in (x, y):
            with pytest.raises(NotImplementedError, match="no second derivatives"):
                torch.autograd.grad(loss + gradient.square().sum(), leaf, retain_graph=True)


@pytest.mark.parametrize("op", ["cdist", "cos_sim", "cross", "hsigmoid_loss", "knn"])
def test_an_async_client_is_named(torch, op):
    arguments = [torch.ones(1, 3)] * (3 if op in ("hsigmoid_loss", "knn") else 2)
    with pytest.raises(tensorwire.InvalidArgumentError, match=f"{op}: .*Client.* got AsyncClient"):
        getattr(tensorwire.torch, op)(tensorwire.AsyncClient("127.0.0.1:1"), *arguments)


def test_bfloat16_is_widened_and_gets_its_own_type_back(client, torch):
    x = torch.tensor([[3.0, 4.0]], dtype=torch.bfloat16, requires_grad=True)
    distance = tensorwire.torch.cdist(client, x, np.zeros((1, 2), np.float32))
    assert (distance.dtype, distance.item()) == (torch.float32, 5)
    distance.sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor([[0.6, 0.8]], dtype=torch.bfloat16))


def test_the_distance_that_the_readme_says_pytorch_gets_wrong(client, torch):
    points = np.float32([[500_000 + 3 * i, 4_200_000 + 4 * i] for i in range(30)])
    assert client.cdist(points, points)[0, 1] == 5
    assert torch.cdist(torch.from_numpy(points), torch.from_numpy(points))[0, 1] != 5


def with_constant(client, op, x, constant):
    if op == "hsigmoid_loss":
        return tensorwire.torch.hsigmoid_loss(client, x, tensorwire.SimpleCode([0, 2], 3), constant)
    return (nearest if op == "knn" else getattr(tensorwire.torch, op))(client, x, constant)


OPS = ["cdist", "cos_sim", "cross", "hsigmoid_loss", "knn"]
WRITES = {
    "put": lambda client: client.put("torch-y", np.ones((2, 3))),
    "set_rows": lambda client: client.set_rows("torch-y", [0], np.ones((1, 3))),
    "another shape": lambda client: client.put("torch-y", np.ones((1, 5))),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_the_passes_raises(client, torch, leaves, op, write):
    x, y = leaves((2, 3), (2, 3))
    loss = with_constant(client, op, x, client.put("torch-y", y, persistent=False)).sum()
    expected = torch.autograd.grad(with_constant(client, op, x, y).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), expected)
    WRITES[write](client)
    with pytest.raises(RuntimeError, match=f"{op}: the stored tensor 'torch-y' has been modified"):
        loss.backward()
    client.delete("torch-y")


@pytest.mark.parametrize("op", OPS)
def test_an_array_may_be_reused_between_the_passes(client, torch, leaves, op):
    x, y = leaves((2, 3), (2, 3))
    loss = with_constant(client, op, x, buffer := y.detach().numpy().copy()).sum()
    buffer[:] = 1
    expected = torch.autograd.grad(with_constant(client, op, x, y).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)


def test_labels_that_change_between_the_passes_raise(client, torch, leaves):
    x, weight = leaves((2, 3), (2, 3))
    labels = torch.tensor([0, 2])
    losses = [
        tensorwire.torch.hsigmoid_loss(client, x, tensorwire.SimpleCode(each, 3), weight).sum()
        for each in (labels, client.put("torch-labels", labels))
    ]
    client.put("torch-labels", labels.zero_())
    for loss in losses:
        with pytest.raises(RuntimeError, match="has been modified"):
            loss.backward()
    client.delete("torch-labels")


@pytest.fixture
def codes(client, torch, rng):
    """Of three samples in a tree of 5,000 classes."""
    labels, paths = np.array([7, 4999, 7]), tensorwire.huffman_paths(rng.integers(1, 99, 5000))
    stored = tensorwire.Paths(*map(client.put, ("torch-table", "torch-bits"), paths))
    yield {
        "simple": tensorwire.SimpleCode(torch.tensor(labels), 5000),
        "custom": tensorwire.CustomCode([[4998, -1, 10**6], [3, 3, 0], [-1, 0, 0]], np.eye(3) > 0),
        "by class": tensorwire.ClassCode(labels[:, None], paths),
        "stored tables": tensorwire.ClassCode(labels, stored),
    }
    for tensor in stored:
        client.delete(tensor)


@pytest.mark.parametrize("kind", ["simple", "custom", "by class", "stored tables"])
def test_sparse_sends_only_the_rows_on_the_paths(client, torch, leaves, codes, kind, monkeypatch):
    inputs = x, weight, bias = leaves((3, 8), (4999, 8), (4999,))

    def results(sparse):
        loss = tensorwire.torch.hsigmoid_loss(client, x, codes[kind], weight, bias, sparse=sparse)
        return [loss, *(grad.to_dense() for grad in torch.autograd.grad(loss.sum(), inputs))]

    expected, sent, read = results(sparse=False), [], tensorwire.arguments.as_array

    def counting(*arguments, **options):
        sent.append((array := read(*arguments, **options)).nbytes)
        return array

    monkeypatch.setattr(tensorwire.arguments, "as_array", counting)
    torch.testing.assert_close(results(sparse=True), expected)
    assert 0 < sum(sent) < weight.nbytes / 20


def test_a_sparse_bias_beside_stored_weights(client, torch, leaves):
    x, weight, bias = leaves((2, 3), (9, 3), (9,))
    code, stored = tensorwire.SimpleCode([0, 9], 10), client.put("torch-y", weight)
    dense, sparse = (
        torch.autograd.grad(
            tensorwire.torch.hsigmoid_loss(client, x, code, stored, bias, sparse=each).sum(), bias
        )[0]
        for each in (False, True)
    )
    client.delete(stored)
    assert sparse.is_sparse
    torch.testing.assert_close(sparse.to_dense(), dense)


def test_sparse_of_no_samples(client, torch, leaves):
    x, weight = leaves((0, 3), (9, 3))
    code = tensorwire.SimpleCode(np.zeros(0, int), 10)
    tensorwire.torch.hsigmoid_loss(client, x, code, weight, sparse=True).sum().backward()
    assert weight.grad.is_sparse
    assert not weight.grad.to_dense().any()


@pytest.mark.parametrize(
    ("code", "biases", "message"),
    [
        (tensorwire.SimpleCode([0], 9), 3, "weight must cover the 8 nodes"),
        (tensorwire.SimpleCode([4], 4), 3, r"labels must be in \[0, 4\)"),
        (tensorwire.SimpleCode([0], 4), 4, "bias must have an entry for each of weight's 3 rows"),
        (tensorwire.CustomCode([[3]], [[0]]), 3, r"path_table must hold nodes in \[0, 3\)"),
        (tensorwire.CustomCode([[0.5]], [[0]]), 3, "path_table must"),
        (tensorwire.ClassCode([-1], tensorwire.Paths([[0]], [[0]])), 3, "labels must be in"),
    ],
)
def test_sparse_refuses_what_dense_does(client, torch, leaves, code, biases, message):
    x, weight, bias = leaves((1, 2), (3, 2), (biases,))
    with pytest.raises(tensorwire.InvalidArgumentError, match=message):
        tensorwire.torch.hsigmoid_loss(client, x, code, weight, bias, sparse=True)


@pytest.mark.parametrize("op", OPS)
def test_torch_func_agrees_with_autograd(client, torch, leaves, op):
    batch, y = leaves((2, 4, 3), (2, 3))

    def loss(x, y):
        return with_constant(client, op, x, y).square().sum()

    members = batch.unbind(1)
    expected = [torch.autograd.grad(loss(x, y), (x, y)) for x in members]
    gradients = torch.func.grad(loss, (0, 1))
    torch.testing.assert_close(gradients(members[0], y), expected[0])
    torch.testing.assert_close(torch.func.jacrev(loss, (0, 1))(members[0], y), expected[0])
    by_member = tuple(map(torch.stack, zip(*expected, strict=True)))
    torch.testing.assert_close(torch.vmap(gradients, (1, None))(batch, y), by_member)
    losses = torch.vmap(loss, (1, None))(batch, y)
    torch.testing.assert_close(losses, torch.stack([loss(x, y) for x in members]))
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), y)[0], by_member[1].sum(0))
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jacfwd(loss)(members[0], y)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.func.grad(lambda x: gradients(x, y)[0].sum())(members[0])


def test_gradients_for_each_sample_and_its_label(client, torch, leaves):
    (x, weight), labels = leaves((3, 1, 2), (4, 2)), torch.tensor([[0], [4], [2]])

    def loss(weight, x, labels, sparse=False):
        code = tensorwire.SimpleCode(labels, 5)
        return tensorwire.torch.hsigmoid_loss(client, x, code, weight, sparse=sparse).sum()

    ours = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weight, x, labels)
    expected = [torch.autograd.grad(loss(weight, x[i], labels[i]), weight)[0] for i in range(3)]
    torch.testing.assert_close(ours, torch.stack(expected))
    with pytest.raises(NotImplementedError, match=r"sparse=True does not work under torch\.func"):
        torch.func.grad(loss)(weight, x[0], labels[0], sparse=True)
