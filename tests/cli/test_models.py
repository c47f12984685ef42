"""``quantize`` and ``dequantize`` on whole models, read back with the safetensors library."""

import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file


def metadata(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def table(out):
    return {row.pop("tensor"): row for row in csv.DictReader(out.splitlines())}


@pytest.fixture
def model(rng):
    matrix = rng.standard_normal((7, 5)) * np.logspace(-3, 3, 7)[:, None]
    matrix[2] = 0
    tensors = {
        **{dtype: matrix.astype(dtype) for dtype in ("float16", "float32", "float64")},
        "bias": np.float32([1, np.nan, -np.inf]),
        "float kernel": np.stack([matrix, -2 * matrix, matrix / 3], axis=-1),
        "ids": np.arange(6).reshape(2, 3),
        "flags": np.array([True, False, True]),
        "empty": np.zeros((0, 4), np.float32),
        "step": np.array(7, np.int16),
    }
    save_file(tensors, "m.safetensors", {"format": "pt"})
    return tensors


@pytest.mark.parametrize(("dtype", "axis"), [("int8", 0), ("int16", 1), ("int8", -1)])
def test_weights_become_codes_and_everything_comes_back(cli, served, model, dtype, axis):
    flags = f"--dtype {dtype}" + f" --channel-axis {axis}" * bool(axis)
    rows = table(cli.ok(f"quantize m.safetensors {flags} -o q.safetensors"))
    cli.ok("dequantize q.safetensors -o r.safetensors")
    archive, restored = load_file("q.safetensors"), load_file("r.safetensors")
    assert restored.keys() == model.keys() == rows.keys() - {"total"}
    assert metadata("r.safetensors") == {"format": "pt"}
    assert int(rows["total"]["size"]) == sum(each.nbytes for each in model.values())
    assert int(rows["total"]["new_size"]) == sum(each.nbytes for each in archive.values())

    for name, tensor in model.items():
        assert (restored[name].dtype, restored[name].shape) == (tensor.dtype, tensor.shape)
        if not name.startswith("float"):
            assert archive[name].tobytes() == restored[name].tobytes() == tensor.tobytes()
            continue
        exact = tensor.astype(np.float64)
        peaks = np.abs(exact).max(tuple(np.delete(range(exact.ndim), axis)), keepdims=True)
        step = peaks / np.iinfo(dtype).max
        np.testing.assert_array_equal(archive[f"{name}.max_abs"], peaks.ravel().astype(np.float32))
        assert archive[f"{name}.codes"].dtype == dtype
        assert (np.abs(archive[f"{name}.codes"] * step - exact) <= 0.51 * step).all()
        assert not archive[f"{name}.codes"][2].any()
        errors = np.abs(restored[name] - exact)
        assert (errors <= 0.51 * step + np.abs(exact) * np.finfo(tensor.dtype).eps).all()
        assert float(rows[name]["max_error"]) == pytest.approx(errors.max(), 0.01)
        relative = np.linalg.norm(errors) / np.linalg.norm(exact)
        assert float(rows[name]["relative_error"]) == pytest.approx(relative, 0.01)


def test_each_tensor_is_aligned_for_programs_that_map_the_file(cli, served, model):
    cli.ok("quantize m.safetensors --dtype int8 -o q.safetensors")
    data = Path("q.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name, tensor in load_file("q.safetensors").items():
        assert (start + header[name]["data_offsets"][0]) % tensor.itemsize == 0


def test_bfloat16_comes_back_rounded_to_nearest_and_float8_is_kept(cli, served):
    # 127, 1.5 and 0.25; then 1 and 0.9375, whose code 119 stands for 0.93701 and rounds back up.
    weights = (np.float32([127, 1.5, 0.25, 1, 0.9375, 0]).view(np.uint32) >> 16).astype("<u2")
    header = json.dumps(
        {
            "w": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
            "small": {"dtype": "F8_E4M3", "shape": [1, 2], "data_offsets": [12, 14]},
        }
    ).encode()
    data = len(header).to_bytes(8, "little") + header + weights.tobytes() + b"\x01\x02"
    Path("m.safetensors").write_bytes(data)
    cli.ok("quantize m.safetensors --dtype int8 -o m.safetensors")
    cli.ok("dequantize m.safetensors -o m.safetensors")
    restored = dict(safetensors.deserialize(Path("m.safetensors").read_bytes()))
    assert (restored["small"]["dtype"], restored["small"]["data"]) == ("F8_E4M3", b"\x01\x02")
    values = (np.frombuffer(restored["w"]["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    assert (restored["w"]["dtype"], values.tolist()) == ("BF16", [127, 2, 0, 1, 0.9375, 0])


def test_memory_is_that_of_one_tensor(cli, served):
    matrix = np.ones((512, 512), np.float32)
    save_file({f"layer{n}": matrix.copy() for n in range(32)}, "m.safetensors")
    for command in ("quantize m.safetensors -o q", "dequantize q.safetensors -o r"):
        tracemalloc.start()
        try:
            cli.ok(f"{command}.safetensors")
            assert tracemalloc.get_traced_memory()[1] < 8 * matrix.nbytes
        finally:
            tracemalloc.stop()


def test_without_an_output_there_is_only_the_table_and_names_stay_text(cli, served, files):
    save_file({"=1+1": np.eye(2), "a,\x1b[2J\n": np.eye(2)}, "m.safetensors")
    status, out, err = cli.call("quantize m.safetensors")
    assert (status, list(table(out))) == (0, ["'=1+1", r"a,\x1b[2J\n", "total"])
    assert "nothing was written" in err
    assert files() == ["m.safetensors"]


def test_a_shard_of_one_tensor_is_a_model_and_a_named_tensor_is_not(cli, served):
    save_file({"lm_head.weight": np.eye(2, dtype=np.float16)}, "one.safetensors", {"format": "pt"})
    cli.ok("quantize one.safetensors -o q.safetensors")
    assert load_file("q.safetensors").keys() == {"lm_head.weight.codes", "lm_head.weight.max_abs"}
    cli.ok("dequantize q.safetensors -o r.safetensors")
    restored = load_file("r.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(restored, np.eye(2, dtype=np.float16), strict=True)
    assert metadata("r.safetensors") == {"format": "pt"}
    cli.ok("quantize one.safetensors:lm_head.weight -o q.safetensors")
    assert load_file("q.safetensors").keys() == {"codes", "max_abs"}


def test_the_scales_of_quantised_layers_are_kept(cli, served, rng):
    kept = {
        "mlp.weight": ("F8_E4M3", 1),
        "mlp.weight_scale_inv": ("F32", 4),
        "in_another_shard.weight_scale": ("BF16", 2),
        "packed.weight": ("U32", 4),
        "packed.biases": ("F16", 2),
    }
    header, data = {}, b""
    for name, (dtype, width) in (kept | {"upscale.weight": ("F32", 4)}).items():
        header[name] = {"dtype": dtype, "shape": [2, 3], "data_offsets": [len(data)]}
        data += rng.integers(1, 64, 6 * width, np.uint8).tobytes()
        header[name]["data_offsets"].append(len(data))
    text = json.dumps(header).encode()
    Path("m.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    cli.ok("quantize m.safetensors --dtype int8 -o q.safetensors")
    before, after = (
        dict(safetensors.deserialize(Path(f"{name}.safetensors").read_bytes())) for name in "mq"
    )
    assert after.keys() == {*kept, "upscale.weight.codes", "upscale.weight.max_abs"}
    assert all(after[name] == before[name] for name in kept)


@pytest.mark.parametrize("output", ["q.npz", "q.safetensors", "@q"])
def test_one_tensors_archive_records_its_axis(cli, served, output):
    np.save("x.npy", x := np.float32([[1, 200], [3, 400]]))
    for flag in ("--channel-axis 1", "--channel-axis 0", ""):
        cli.ok(f"quantize x.npy {flag} -o {output}")
        cli.ok(f"dequantize {output} -o back.npy")
        np.testing.assert_allclose(np.load("back.npy"), x, atol=0.01)
    cli.ok(f"quantize x.npy --channel-axis 1 -o {output}")
    cli.ok(f"dequantize {output} --channel-axis 1")
    assert "it records the axis 1" in cli.error(f"dequantize {output} --channel-axis 0")


def test_an_archive_without_its_axis_asks_for_it(cli, served):
    np.savez("q.npz", codes=np.int8([[127, 127], [0, 127]]), max_abs=np.float32([127, 254]))
    assert "pass the --channel-axis that quantize had" in cli.error("dequantize q.npz")
    cli.ok("dequantize q.npz --channel-axis 1 -o back.npy")
    assert np.load("back.npy").tolist() == [[127, 254], [0, 254]]


def test_nan_gets_a_code_only_if_asked(cli, served):
    np.save("x.npy", np.float32([np.nan, -1]))
    assert "x must be finite" in cli.error("quantize x.npy")
    cli.ok("quantize x.npy --dtype int8 --no-strict -o q.npz")
    assert np.load("q.npz")["codes"].tolist() == [127, -127]


@pytest.mark.parametrize(
    ("tensors", "flags", "message"),
    [
        ({"w": [[np.nan]]}, "", "m.safetensors:w: quantize: "),
        ({"w": [[1e300]]}, "", "m.safetensors:w: quantize: "),
        ({"w": [[1.0]], "w.codes": [1]}, "", "the codes need the name 'w.codes'"),
        ({"w": [1.0]}, "", "it holds no float weights"),
        ({"w": [[1.0]]}, "--max-abs 1", "--max-abs is for one tensor"),
        ({"w": [[1.0]]}, "--channel-axis 2", "--channel-axis must be an axis of every weight"),
        ({"w": [[1.0]]}, "--no-strict", "--no-strict is for one tensor"),
        ({"w": [[1.0]]}, "-o q.npz", "q.npz: a whole model needs a .safetensors file"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_no_file(cli, served, files, tensors, flags, message):
    save_file({name: np.array(v) for name, v in (tensors | {"a": [1]}).items()}, "m.safetensors")
    assert message in cli.error(f"quantize m.safetensors -o q.safetensors {flags}")
    assert files() == ["m.safetensors"]


def test_archives_that_cannot_be_used(cli, served, model):
    cli.ok("quantize m.safetensors -o q.safetensors")
    assert "already quantised" in cli.error("quantize q.safetensors")
    assert "pass -o FILE.safetensors" in cli.error("dequantize q.safetensors")
    assert "leave out --channel-axis" in cli.error("dequantize q.safetensors --channel-axis 0")
    tensors, record = load_file("q.safetensors"), metadata("q.safetensors")
    restore = "dequantize q.safetensors -o r.safetensors"
    save_file(tensors, "q.safetensors", {"tensorwire.quantized": '{"format": 2}'})
    assert "its format is newer" in cli.error(restore)
    del tensors["float32.max_abs"]
    save_file(tensors, "q.safetensors", record)
    assert "does not describe its tensors" in cli.error(restore)
    Path("q.safetensors").write_bytes(Path("q.safetensors").read_bytes()[:-1])
    assert "cannot be read as .safetensors" in cli.error(restore)
