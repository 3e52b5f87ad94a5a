"""Kunlunxin XPUs: torch_xmlir and BKCL, under CUDA's names. They have nothing to do with Intel's torch.xpu."""
