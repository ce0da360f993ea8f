"""Real torch_xla on its CPU device, whose two replicas are threads of this process."""

import os

# Without these, torch_xla may look for a TPU, and ask a cloud's metadata server about it.
os.environ |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "CPU_NUM_DEVICES": "2"}
os.environ["FP8_DISTOPT_KERNELS"] = "torch"  # for the CPU runs that judge
