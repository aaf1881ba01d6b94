"""Ascend profiles: the folders of torch_npu and MindSpore, and the output of msprof."""
