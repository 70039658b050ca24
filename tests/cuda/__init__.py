"""Tests of assets for the CUDA provider."""
