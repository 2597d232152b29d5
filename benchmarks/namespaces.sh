#!/usr/bin/env bash
# Train under torchrun across two network namespaces, compare the checkpoint with a single process's,
# and time the shutdown after a link failure. It needs root and iproute2, and takes about two minutes.
set -euo pipefail
work_directory=$(mktemp -d)
cd "$work_directory"
trap 'ip netns del fwdfwd0; ip netns del fwdfwd1; rm -r "$work_directory"' EXIT
export OMP_NUM_THREADS=1

ip netns add fwdfwd0
ip netns add fwdfwd1
ip link add veth0 netns fwdfwd0 type veth peer name veth0 netns fwdfwd1
for rank in 0 1; do
    ip -n fwdfwd$rank addr add 10.77.0.$((rank + 1))/24 dev veth0
    ip -n fwdfwd$rank link set veth0 up
    ip -n fwdfwd$rank link set lo up
    mkdir node$rank
done

start_nodes() {
    for rank in 1 0; do
        (cd node$rank && GLOO_SOCKET_IFNAME=veth0 exec ip netns exec fwdfwd$rank torchrun --nnodes 2 \
            --node-rank $rank --master-addr 10.77.0.1 --local-addr 10.77.0.$((rank + 1)) -m fwdfwd "$@" \
            > ../log$rank 2>&1) &
    done
}
options=(train --recipe paper --set widths=300,300,300,300 --device cpu)

start_nodes "${options[@]}" --set epochs=20 --out distributed
wait
fwdfwd "${options[@]}" --set epochs=20 --out single &> /dev/null
cmp {node0/distributed,single}/checkpoint.safetensors && echo "The checkpoints are identical."

start_nodes "${options[@]}" --set epochs=200 --out interrupted
until [ -e node0/interrupted/checkpoint.safetensors ]; do sleep 0.1; done
ip -n fwdfwd1 link set veth0 down
SECONDS=0
wait
echo "Both nodes exited $SECONDS s after the link went down:"
grep -h "^Error" log0 log1
fwdfwd resume node0/interrupted &> /dev/null
fwdfwd "${options[@]}" --set epochs=200 --out uninterrupted &> /dev/null
cmp {node0/interrupted,uninterrupted}/checkpoint.safetensors &&
    echo "The checkpoints are identical after resuming in one process."
