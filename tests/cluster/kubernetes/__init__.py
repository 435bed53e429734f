"""A real Kubernetes on the test cluster's hosts, in place of sshd and Slurm.

`login` has etcd, the API server, the scheduler, the controllers and kubectl. Each node has kubelet,
containerd and runc. The only image is IMAGE: this machine's /usr, this Python and its libraries, but no
rankrun, home or working folder. There is no DNS or kube-proxy. Limits are scheduled and not enforced, since
the machine's cgroups are read-only in here.

`python -m cluster.kubernetes` fetches the programs, which the first use does too.
"""

from cluster.kubernetes.control import Kubernetes
from cluster.kubernetes.image import IMAGE
from cluster.kubernetes.programs import missing

__all__ = ["IMAGE", "Kubernetes", "missing"]
