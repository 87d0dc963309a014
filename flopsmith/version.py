"""The release. It lies in the lowest layer, which every other may import."""

__version__ = "0.1.0"
