"""This release of polystage. The package metadata is missing where Ray has shipped only the code."""

VERSION = "0.1.0"
