"""A one-node Kubernetes cluster: the control plane and a kubelet on containerd, with 2 A100-40GB.

Commands run on the host `login`, which has no GPU, and the cluster on `gpu1`. There is no registry,
kube-proxy or cluster DNS: only the images in `images.py` run, and a Service carries no traffic.

KUBECONFIG has every right, in the namespace `default`. TEST_LIMITED_KUBECONFIG may only edit the
namespace `team`. Volume claims bind at once, through the controller manager's own host-path
provisioner; only root may write to such a volume. With --bare the node has the driver and the
runtime, but no device plugin and no labels. The fault shared-gpu offers the first card twice.
`sites.py` has the site profiles.
"""

from testbed.pools.kubernetes.cluster import Kubernetes

POOL = Kubernetes
