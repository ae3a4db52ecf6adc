"""The installed version, which `keenvl --version` reads without the rest of the package."""

from importlib.metadata import PackageNotFoundError, version

try:
    __version__ = version("keenvl")
except PackageNotFoundError:  # a checkout on the path
    __version__ = "0+unknown"
