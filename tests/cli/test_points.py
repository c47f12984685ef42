"""Meshes and point clouds give x, y and z of each vertex, in the file's order."""

import struct
from pathlib import Path

import numpy as np
import pytest
import trimesh
from pypcd4 import Encoding, PointCloud

from tensorwire.cli.inputs import Inputs

# One is repeated and one is in no face, and both must keep their rows.
VERTICES = [[0, 0, 0.5], [9, 9, 9], [1, 0, 0], [0, 1.25, 0], [1, 0, 0], [-2, 3, 4]]
FACES = [[5, 2, 3], [0, 4, 3]]
COLOURS = np.arange(200, 224, dtype=np.uint8).reshape(6, 4)
PLY = (
    "ply\nformat {} 1.0\nelement vertex {}\nproperty uchar red\nproperty double x\n"
    "property double y\nproperty double z\nelement face 2\n"
    "property list uchar int vertex_indices\nend_header\n"
)
PCD = (
    "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F U\nCOUNT 1 1 1 1\n"
    "WIDTH {0}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {0}\nDATA ascii\n"
)


def export(name, **options):
    trimesh.Trimesh(VERTICES, FACES, vertex_colors=COLOURS, process=False).export(name, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [("m.ply", {}), ("m.ply", {"encoding": "ascii"}), ("m.obj", {}), ("m.off", {})],
)
def test_a_mesh_with_colours(name, options):
    export(name, **options)
    assert Inputs().contents(name).vectors.tolist() == VERTICES


@pytest.mark.parametrize("encoding", ["binary", "ascii"])
def test_a_cloud_with_colours(encoding):
    trimesh.PointCloud(VERTICES, COLOURS).export("c.ply", encoding=encoding)
    assert Inputs().contents("c.ply").vectors.tolist() == VERTICES


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.ply", PLY.format("ascii", 2) + "7 500000.125 2 3\n7 4 5 6\n3 0 1 0\n4 0 1 0 1\n"),
        ("m.obj", "# x\nv 500000.125 2 3\nvn 0 0 1\nusemtl a\nf 1 1 1\n v\t4 5 6 1\nf 2/1 1/1 2/1"),
        ("m.off", "COFF\n# x\n2 1 0\n500000.125 2 3 9 9 9 9\n\n4 5 6 9 9 9 9\n3 0 1 0\n"),
        ("m.off", "OFF2 0 0\n500000.125 2 3\n4 5 6\n"),
        ("c.pts", "2\n500000.125 2 3 -900 1 2 3\n4 5 6 -800 1 2 3\n"),
        ("c.pts", "1\r\n500000.125 2 3\r\n1\r\n4 5 6\r\n"),
        ("c.pts", "500000.125 2 3\n4 5 6\n"),
    ],
)
def test_as_other_programs_write_them(name, text):
    Path(name).write_bytes(text.encode())
    assert Inputs().contents(name).vectors.tolist() == [[500000.125, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "m.ply",
            PLY.format("ascii", 3) + "7 1 2 3\n7 4 5 6\n3 0 1 0\n3 0 1 0\n",
            "states 5 lines",
        ),
        ("m.ply", PLY.format("ascii", 10**12) + "7 1 2 3\n", ""),
        ("m.ply", PLY.format("binary_big_endian", 10**12) + "1234", "does not fit its header"),
        ("m.ply", "ply\nformat ascii 1.0\n", "it cannot be read as .ply"),
        ("m.off", f"OFF\n{10**12} 0 0\n1 2 3\n", "states 1,000,000,000,000 lines"),
        ("m.off", "OFF\n2 1 0\n1 2 3\n3 0 1 0\n", "lines"),
        ("m.off", "1 2 3\n", "it cannot be read as .off"),
        ("m.obj", "v 1 2 3\nv 4 5", "line 2: '4 5' is not x, y and z"),
        ("m.obj", "f 1 2 3\n", "it holds no rows"),
        ("c.pcd", PCD.format(3) + "1 2 3 0\n4 5 6 0\n", "it states 3 points, but holds 2"),
        ("c.pcd", PCD.format(3).replace("ascii", "binary_compressed"), "it cannot be read as .pcd"),
        ("c.pcd", "1 2 3\n", "it cannot be read as .pcd"),
        ("c.pts", "3\n1 2 3\n", "it states 3 lines, but holds 1"),
    ],
)
def test_a_faulty_file_is_refused(cli, name, text, message):
    Path(name).write_text(text)
    error = cli.error(f"transpose {name}")
    assert error.startswith(f"{name}: ")
    assert message in error


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.ply", PLY.replace("double", "float").format("ascii", 1) + "7 {} 2 3\n3 0 0 0\n3 0 0 0"),
        ("c.pcd", PCD.format(1) + "{} 2 3 4278190335\n"),
    ],
)
def test_text_that_is_said_to_be_float32_keeps_its_digits(name, text):
    Path(name).write_text(text.format("4200031.123"))
    assert Inputs().contents(name).vectors.tolist() == [[4200031.123, 2, 3]]


@pytest.mark.parametrize(("order", "word"), [("<", "little"), (">", "big")])
def test_a_binary_ply_of_triangles_and_quads(order, word):
    header = PLY.format(f"binary_{word}_endian", len(VERTICES)).encode()
    vertices = b"".join(struct.pack(f"{order}B3d", 7, *vertex) for vertex in VERTICES)
    faces = struct.pack(f"{order}B3iB4i", 3, 0, 1, 2, 4, 0, 1, 2, 3)
    Path("m.ply").write_bytes(header + vertices + faces)
    assert Inputs().contents("m.ply").vectors.tolist() == VERTICES


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_a_pcd_cloud_with_intensities(encoding):
    points = np.tile(np.column_stack([VERTICES, range(6)]), (9, 1))
    PointCloud.from_xyzi_points(points).save("c.pcd", Encoding(encoding))
    assert Inputs().contents("c.pcd").vectors.tolist() == VERTICES * 9
