"""Huawei Ascend NPUs: torch_npu and HCCL."""
