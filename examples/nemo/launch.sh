#!/usr/bin/env bash
# Starts this node's ranks of `fp8-distopt train`, and passes all arguments to it. Run it once on each node:
#
#   NODES=4 NODE_RANK=0 MASTER_ADDR=node0 examples/nemo/launch.sh --config examples/nemo/gpt_1p3b.yaml \
#       --out /shared/runs/1p3b corpus=/shared/corpus_text_document
#
# Under Slurm it reads NODES, NODE_RANK and MASTER_ADDR from the job:
#
#   srun --nodes 4 --ntasks-per-node 1 --gpus-per-node 8 examples/nemo/launch.sh --config ...
#
# RANKS_PER_NODE (default: one per GPU), MASTER_PORT (29500) and PYTHON (python3) are optional.
# --out must be on a file system that all nodes share. The same command resumes, on any number of nodes.
set -euo pipefail

nodes=${NODES:-${SLURM_NNODES:?set NODES to the number of nodes}}
node_rank=${NODE_RANK:-${SLURM_NODEID:?set NODE_RANK to the number of this node, from 0}}
if [[ -z ${MASTER_ADDR:-} ]]; then
    hosts=$(scontrol show hostnames "${SLURM_JOB_NODELIST:?set MASTER_ADDR to the address of node 0}")
    MASTER_ADDR=${hosts%%$'\n'*}
fi

# torchrun reads `$` in an argument as the start of a macro, and `$$` as a dollar sign.
exec "${PYTHON:-python3}" -m torch.distributed.run \
    --nnodes "$nodes" --node-rank "$node_rank" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}" \
    -m -- fp8_distopt train "${@//\$/\$\$}"
