"""The Python client of Tensorwire: fast, accurate tensor ops and exact search over gRPC."""

from tensorwire.codes import ClassCode, CustomCode, Paths, SimpleCode
from tensorwire.errors import *
from tensorwire.results import *
